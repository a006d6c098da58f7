"""Accepting connections up to a limit. The event loop's own server tells of one only after its TLS handshake."""

import asyncio
import errno
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from ssl import SSLContext

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from ..errors import InvalidInput
from .addresses import look_up
from .tasks import background

# In seconds. The first is for a client's handshake and its first request.
_LONGEST_ARRIVAL, _PAUSE_AFTER_ERROR = 60, 0.1


async def keep_accepting(listener: socket.socket, take: Callable[[socket.socket], object]) -> None:
    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # Out of file descriptors, or the caller has gone.
            await anyio.sleep(_PAUSE_AFTER_ERROR)
        else:
            take(connection)
            await checkpoint()


class Acceptor:
    """Gives each connection to a new protocol, and keeps those that ask for nothing from locking others out.

    `room` says how many more connections the protocols may have. A connection too many takes the place of the oldest
    that has not been `kept`. If there is none, it is closed at once.
    """

    def __init__(
        self, protocol: Callable[[], asyncio.Protocol], tls: SSLContext | None, room: Callable[[], int]
    ) -> None:
        self._protocol, self._tls, self._room = protocol, tls, room
        self._arriving: dict[asyncio.Protocol, tuple[socket.socket, asyncio.TimerHandle]] = {}

    @asynccontextmanager
    async def listening(self, address: str) -> AsyncIterator[str]:
        """Gives the address, with the port that was chosen if it was 0."""
        host, _, port = address.rpartition(":")
        with ExitStack() as stack:
            try:
                listeners = await _bind(stack, host.strip("[]"), int(port))
            except OSError as error:
                cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
                raise InvalidInput(f"can't listen on {address}: {cause}") from None
            async with background() as tasks:
                for listener in listeners:
                    tasks.start_soon(keep_accepting, listener, partial(self._admit, tasks))
                yield f"{host}:{listeners[0].getsockname()[1]}"

    def keep(self, protocol: asyncio.Protocol) -> None:
        """Its client has asked for something."""
        if arrival := self._arriving.pop(protocol, None):
            arrival[1].cancel()

    def _admit(self, tasks: TaskGroup, connection: socket.socket) -> None:
        protocol = self._protocol()
        timer = asyncio.get_running_loop().call_later(_LONGEST_ARRIVAL, self._hang_up, protocol)
        self._arriving[protocol] = connection, timer
        tasks.start_soon(self._hand_over, connection, protocol)
        if len(self._arriving) > self._room():
            self._hang_up(next(iter(self._arriving)))

    async def _hand_over(self, connection: socket.socket, protocol: asyncio.Protocol) -> None:
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection, ssl=self._tls)

    def _hang_up(self, protocol: asyncio.Protocol) -> None:
        """Not by cancelling the hand-over: uvloop would close the connection, and never tell its protocol."""
        connection, timer = self._arriving.pop(protocol)
        timer.cancel()
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


async def _bind(stack: ExitStack, host: str, port: int) -> list[socket.socket]:
    """On each of the name's addresses that this host has, all with one port."""
    found = await look_up(host, port)
    listeners: list[socket.socket] = []
    for each in found:
        family, (ip, _, *zone) = each
        try:
            listener = stack.enter_context(socket.create_server((ip, port, *zone), family=family))
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT) or (each is found[-1] and not listeners):
                raise
        else:
            listener.setblocking(False)
            listeners.append(listener)
            port = listener.getsockname()[1]
    return listeners
