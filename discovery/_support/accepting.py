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
from anyio import to_thread
from anyio.lowlevel import checkpoint

from ..errors import InvalidInput
from .tasks import background

# In seconds. The first is for a client's first bytes and its handshake.
_LONGEST_ARRIVAL, _PAUSE_AFTER_ERROR = 60, 0.1


@asynccontextmanager
async def accepting(
    address: str, protocol: Callable[[], asyncio.Protocol], tls: SSLContext | None, room: Callable[[], int]
) -> AsyncIterator[str]:
    """Gives the address, with the port that was chosen if it was 0.

    `room` says how many more connections the protocols may have. A connection too many takes the place of the oldest
    that is still silent or in its handshake. If there is none, it is closed at once.
    """
    loop, arriving = asyncio.get_running_loop(), dict[socket.socket, asyncio.TimerHandle]()

    async def accept(listener: socket.socket) -> None:
        while True:
            await checkpoint()
            await anyio.wait_readable(listener)
            try:
                connection, _ = listener.accept()
            except OSError:
                await anyio.sleep(_PAUSE_AFTER_ERROR)
                continue
            arriving[connection] = loop.call_later(_LONGEST_ARRIVAL, hang_up, connection)
            tasks.start_soon(hand_over, connection)
            if len(arriving) > room():
                hang_up(next(iter(arriving)))

    async def hand_over(connection: socket.socket) -> None:
        try:
            await anyio.wait_readable(connection)
        except BaseException:
            connection.close()
            raise
        else:
            with suppress(OSError):
                await loop.connect_accepted_socket(protocol, connection, ssl=tls)
        finally:
            forget(connection)

    def hang_up(connection: socket.socket) -> None:
        """Cancelled in mid-hand-over, uvloop would close the connection and never tell its protocol."""
        forget(connection)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def forget(connection: socket.socket) -> None:
        if timer := arriving.pop(connection, None):
            timer.cancel()

    host, _, port = address.rpartition(":")
    with ExitStack() as stack:
        try:
            listeners = await _listen(stack, host.strip("[]"), int(port))
        except OSError as error:
            cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
            raise InvalidInput(f"can't listen on {address}: {cause}") from None
        async with background() as tasks:
            for listener in listeners:
                tasks.start_soon(accept, listener)
            yield f"{host}:{listeners[0].getsockname()[1]}"


async def _listen(stack: ExitStack, host: str, port: int) -> list[socket.socket]:
    """On each of the name's addresses that this host has, all with one port."""
    # uvloop's own look-up drops the zone of a link-local address.
    look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    found = list(dict.fromkeys(await to_thread.run_sync(look_up, abandon_on_cancel=True)))
    listeners: list[socket.socket] = []
    for each in found:
        family, _, _, _, (ip, _, *zone) = each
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
