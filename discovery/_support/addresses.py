"""Network addresses: reading them, and finding one of this host that others can use."""

import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

import anyio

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
    try:
        host.encode("idna")
    except UnicodeError:
        raise InvalidInput(f"{host!r} is not a host name: a part between its dots is empty or too long") from None


def asks_for_tls(address: str) -> bool:
    return address.lower().startswith("https://")


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_local(host: str) -> bool:
    """Whether the host means something else on every machine."""
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host.rstrip(".").rpartition(".")[2] == "localhost"


async def own_address(endpoints: Iterable[str]) -> str:
    """The IP address from which this host reaches the endpoints. It is loopback only if they all are."""
    for endpoint in endpoints:
        parts = urlsplit(f"//{endpoint}")
        with suppress(OSError):
            for family, _, _, _, target in await anyio.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_DGRAM):
                with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
                    route.connect(target)  # Sends nothing; it only has the kernel pick a route.
                    if not is_local(found := route.getsockname()[0]):
                        return str(found)
    return "127.0.0.1"


async def reachable_url(url: str, endpoints: Iterable[str]) -> str:
    """The URL, with this host's address in place of one that means something else on other hosts."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    if not is_local(host):
        return url
    address = await own_address(endpoints)
    if is_local(address) and host not in ("0.0.0.0", "::"):
        return url
    if parts.scheme == "https":
        raise InvalidInput(f"other hosts can't call {url}; give the name on its certificate with --advertise")
    return parts._replace(netloc=host_and_port(address, parts.port or 80)).geturl()
