"""Opening the TCP sockets between ranks, and waiting on them until a stream takes over."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakSet

import anyio

from rollbook.discovery._support.addresses import check_host, host_and_port, look_up
from rollbook.discovery.errors import InvalidInput

S = TypeVar("S", bound=socket.socket)
T = TypeVar("T")

CONNECT_TIMEOUT = 10.0
# The kernel finds a connection that is cut while others to that host work. Not every system has each option.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}

_open: WeakSet[socket.socket] = WeakSet()


def not_inherited(sock: S) -> S:
    """A forked child closes its copy, which would keep the socket open after this process has died."""
    _open.add(sock)
    return sock


def _close_in_child() -> None:
    for sock in list(_open):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


async def bind(host: str, port: int) -> socket.socket:
    check_host(host)
    try:
        family, address = (await look_up(host, port))[0]
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, OverflowError):
        raise InvalidInput(f"can't listen on {host_and_port(host, port)}: it is in use, or not this host's") from None
    listener.setblocking(False)
    return not_inherited(listener)


async def connect(host: str, port: int) -> socket.socket:
    """To the first of the host's addresses that answers."""
    failure = OSError(f"{host} has no address")
    for family, address in await look_up(host, port):
        with socket.socket(family) as sock:
            sock.setblocking(False)
            try:
                with anyio.fail_after(CONNECT_TIMEOUT):
                    await asyncio.get_running_loop().sock_connect(sock, address)
                return socket.socket(fileno=sock.detach())
            except OSError as error:
                failure = error
    raise failure


def with_tls(sock: socket.socket, context: ssl.SSLContext, server_name: str | None = None) -> ssl.SSLSocket:
    """Takes the socket over. Without a name to check, this is the server's end."""
    with sock:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return not_inherited(
            context.wrap_socket(sock, not server_name, do_handshake_on_connect=False, server_hostname=server_name)
        )


async def when_ready(sock: ssl.SSLSocket, operation: Callable[[], T]) -> T:
    while True:
        try:
            return operation()
        except ssl.SSLWantReadError:
            wait = anyio.wait_readable
        except ssl.SSLWantWriteError:
            wait = anyio.wait_writable
        await wait(sock)
