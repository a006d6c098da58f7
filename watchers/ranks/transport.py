"""Connecting a member to a leader: TLS, then a hello with the member's token, then the leader's welcome."""

import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import anyio
import msgspec

from rollbook.discovery._support.accepting import keep_accepting
from rollbook.discovery._support.tasks import task_group

from .identity import SERVER_NAME, Contact, Identity, client_context, vouches_for
from .peers import Peers
from .sockets import connect, when_ready, with_tls

_WELCOME = b"W"
_MAX_HELLO_BYTES = 1024
# Long, since the caller's event loop may be busy between two steps of the handshake.
_HELLO_TIMEOUT = 120.0


class _Hello(msgspec.Struct, forbid_unknown_fields=True):
    """Anyone can send one. Skipping an unknown field would follow its nesting into a `RecursionError`."""

    rank: int
    token: str
    channel: str | None


async def answer_calls(
    listener: socket.socket, identity: Identity, peers: Peers, contact_of: Callable[[int], Contact]
) -> None:
    async def answer(plain: socket.socket) -> None:
        with (
            ExitStack() as refused,
            anyio.move_on_after(_HELLO_TIMEOUT),
            suppress(OSError, ValueError, msgspec.DecodeError),
        ):
            sock = refused.enter_context(with_tls(plain, identity.server_context))
            hello = msgspec.json.decode(await when_ready(sock, partial(sock.recv, _MAX_HELLO_BYTES)), type=_Hello)
            if vouches_for(contact_of(hello.rank), hello.token) and not peers.has_attached(hello.channel, hello.rank):
                sock.send(_WELCOME)
                peers.attach(hello.channel, hello.rank, sock)
                refused.pop_all()

    async with task_group() as tasks:
        await keep_accepting(listener, lambda plain: tasks.start_soon(answer, plain))


async def call(
    contact: Contact, identity: Identity, rank: int, channel: str | None, patience: float | None = None
) -> ssl.SSLSocket | None:
    """None if the leader doesn't take the call, or doesn't start to answer within `patience` seconds."""
    host, _, port = contact["address"].rpartition(":")
    with ExitStack() as refused, suppress(OSError):
        context = client_context(contact)
        sock = refused.enter_context(with_tls(await connect(host.strip("[]"), int(port)), context, SERVER_NAME))
        with anyio.fail_after(patience):
            await when_ready(sock, sock.do_handshake)
        # No time-out from here on: the leader may take the call, and would see its end as this rank's death.
        await when_ready(sock, partial(sock.send, msgspec.json.encode(_Hello(rank, identity.token, channel))))
        if await when_ready(sock, partial(sock.recv, len(_WELCOME))) == _WELCOME:
            refused.pop_all()
            return sock
    return None
