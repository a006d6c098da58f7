"""Network addresses: reading them, and finding one of this host that others can use."""

import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import anyio
from anyio import to_thread

from ..errors import InvalidInput


def parse_address(text: str, default_port: int | None = None) -> str:
    """`host:port`, from that or from an http or https URL."""
    if "@" in text:
        raise InvalidInput("an address must not hold credentials; give them in the environment or a file")
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        host, port = url.hostname, default_port if url.port is None else url.port
    except ValueError as error:
        raise InvalidInput(f"{text!r} is not HOST:PORT: {error}") from None
    if not host or port is None or url.scheme not in ("http", "https") or url.path.strip("/") or " " in host:
        raise InvalidInput(f"{text!r} is not HOST:PORT")
    check_host(host)
    return host_and_port(host, port)


def check_host(host: str) -> None:
    """The resolver raises no `OSError` for such a name, but a `UnicodeError`."""
    if host.isascii() and all(0 < len(part) < 64 for part in host.split(".")):
        return  # The codec takes 2 ms to load.
    try:
        host.encode("idna")
    except UnicodeError:
        raise InvalidInput(f"{host!r} is not a host name: a part between its dots is empty or too long") from None


def asks_for_tls(address: str) -> bool:
    return address.lower().startswith("https://")


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def socket_address(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def is_local(host: str) -> bool:
    """Whether the host means something else on every machine."""
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host.rstrip(".").rpartition(".")[2] == "localhost"


async def look_up(
    host: str, port: int, kind: socket.SocketKind = socket.SOCK_STREAM
) -> list[tuple[socket.AddressFamily, tuple[Any, ...]]]:
    """Each socket address of a host, with its family. uvloop's own look-up drops the zone of a link-local one."""
    ask = partial(socket.getaddrinfo, host, port, type=kind)
    # A limiter of its own, so that the program's busy threads can't hold up a reconnect.
    found = await to_thread.run_sync(ask, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    return list(dict.fromkeys((family, address) for family, *_, address in found))


async def _routes(host: str, port: int) -> list[tuple[str, str]]:
    """Each of the host's IP addresses, with the one of ours that reaches it."""
    routes = []
    with suppress(OSError):
        for family, target in await look_up(host, port, socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(target)  # Sends nothing; it only has the kernel pick a route.
                routes.append((str(target[0]), str(route.getsockname()[0])))
    return routes


async def is_this_host(host: str) -> bool:
    return is_local(host) or any(is_local(theirs) or theirs == ours for theirs, ours in await _routes(host, 9))


async def own_address(endpoints: Iterable[str], ipv6: bool | None = None) -> str:
    """The IP address from which this host reaches the endpoints. It is loopback only if they all are.

    `ipv6` says which kind is wanted, where there is a choice.
    """
    found: list[str] = []
    for endpoint in endpoints:
        parts = urlsplit(f"//{endpoint}")
        found += (ours for _, ours in await _routes(parts.hostname or "", parts.port or 9) if not is_local(ours))
        if wanted := [each for each in found if ipv6 in (None, ":" in each)]:
            return wanted[0]
    return found[0] if found else "::1" if ipv6 else "127.0.0.1"


async def reachable_url(url: str, endpoints: Iterable[str]) -> str:
    """The URL, with this host's address in place of one that means something else on other hosts."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    if not is_local(host):
        return url
    is_name = host.rstrip(".").endswith("localhost")
    is_unspecified = not is_name and ipaddress.ip_address(host).is_unspecified
    address = await own_address(endpoints, None if is_name else ":" in host)
    if is_local(address) and not is_unspecified:
        return url
    if parts.scheme == "https":
        raise InvalidInput(f"other hosts can't call {url}; give the name on its certificate with --advertise")
    return parts._replace(netloc=host_and_port(address, parts.port or 80)).geturl()
