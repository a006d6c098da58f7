"""A name's addresses, one by one. Given the name, gRPC would return to the first that connects, however unfit."""

import ipaddress
from contextlib import suppress
from typing import NamedTuple

import anyio
import grpc

from ..errors import Unreachable
from .addresses import host_and_port, look_up
from .rpc import open_channel


class Server(NamedTuple):
    """One of the servers behind a name."""

    name: str
    """`HOST:PORT`, as the user gave it."""
    address: str
    """`IP:PORT`."""

    def __str__(self) -> str:
        return self.name if self.name == self.address else f"{self.name} ({self.address})"

    @property
    def is_ipv6(self) -> bool:
        return self.address.startswith("[")

    def open_channel(
        self, credentials: grpc.ChannelCredentials | None, *options: tuple[str, int | str]
    ) -> grpc.aio.Channel:
        """A channel to this address alone. TLS checks the certificate against the name."""
        target = f"{'ipv6' if self.is_ipv6 else 'ipv4'}:{self.address}"
        return open_channel(target, credentials, ("grpc.default_authority", self.name), *options)


async def resolve(name: str, timeout: float) -> list[Server]:
    """All that `HOST:PORT` stands for now. Raises `Unreachable`, whose text can follow "etcd at" or "the relay at"."""
    host, _, port = name.rpartition(":")
    with suppress(ValueError):
        ipaddress.ip_address(host.strip("[]"))
        return [Server(name, name)]
    with anyio.move_on_after(timeout), suppress(OSError, UnicodeError):
        return [Server(name, host_and_port(*address[:2])) for _, address in await look_up(host, int(port))]
    raise Unreachable(f"{name} has a host name that doesn't resolve")
