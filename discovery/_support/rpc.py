"""grpc.aio made safe under anyio."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import grpc
from anyio.lowlevel import checkpoint_if_cancelled

from ..errors import InvalidInput, RollbookError, Unreachable
from .forks import fork_guard

T = TypeVar("T")

CLOSED_AT_ONCE = "failed to connect to all addresses.*(closed|reset|end of tcp|broken pipe)"
"""How gRPC tells of a server that hangs up before it has said anything, as one with TLS does on plain text."""

OWN_VARIABLES: set[str] = set()
"""Those that we set for gRPC's sake, and that a launched engine should not inherit."""


def default_grpc_variable(name: str, value: str) -> None:
    """gRPC has no other way to take these. It reads them when the process opens its first channel."""
    if name not in os.environ:
        os.environ[name] = value
        OWN_VARIABLES.add(name)


# gRPC's fork handlers restart its threads in the child, which then often crashes, even if it never uses gRPC.
default_grpc_variable("GRPC_ENABLE_FORK_SUPPORT", "0")

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # Equal channels would otherwise share one dead socket, and its reconnect backoff of up to 120 s.
    ("grpc.use_local_subchannel_pool", 1),
    # `http_proxy` is meant for the internet, not for the cluster's own services.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
)


def open_channel(
    target: str, credentials: grpc.ChannelCredentials | None, *options: tuple[str, int | str]
) -> grpc.aio.Channel:
    """`target` must name its scheme, or a host called `unix` would be read as one."""
    fork_guard.check()
    if credentials is None:
        return fork_guard.track(grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS + options))
    return fork_guard.track(grpc.aio.secure_channel(target, credentials, _CHANNEL_OPTIONS + options))


def grpc_server(*options: tuple[str, int]) -> grpc.aio.Server:
    fork_guard.check()
    # By default a second server would bind the same port silently.
    return grpc.aio.server(options=(("grpc.so_reuseport", 0), *options))


@asynccontextmanager
async def serving_grpc(
    server: grpc.aio.Server, address: str, tls: grpc.ServerCredentials | None = None
) -> AsyncIterator[str]:
    """Gives the address, with the port that was chosen if it was 0."""
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise InvalidInput(f"can't listen on {address}: it is in use, or not this host's") from None
    try:
        with anyio.CancelScope(shield=True):
            await server.start()
        yield f"{address.rpartition(':')[0]}:{port}"
    finally:
        with anyio.CancelScope(shield=True):
            await server.stop(0.1)  # With no grace, each client would log an error.
            await let_cancellations_land()


async def let_cancellations_land() -> None:
    """gRPC confirms a cancelled call a moment later, and logs an error if its loop has closed by then."""
    with anyio.CancelScope(shield=True):
        await anyio.sleep(0.005)


async def guarded(call: Awaitable[T]) -> T:
    """Await a grpc.aio call.

    grpc.aio raises a bare `CancelledError` both when its task is cancelled and when only the call is.
    anyio doesn't know that one as its own, and a task group would silently cancel the siblings.
    """
    try:
        return await call
    except asyncio.CancelledError:
        await checkpoint_if_cancelled()
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise Unreachable("the connection was closed") from None
    except (asyncio.InvalidStateError, grpc.aio.UsageError):
        raise Unreachable("the connection was closed") from None


class Home:
    """The process and event loop that a connection belongs to. Elsewhere, grpc.aio hangs or crashes."""

    def __init__(self) -> None:
        fork_guard.check()
        self._pid = os.getpid()
        self._loop = asyncio.get_running_loop()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.forked:
            raise RollbookError(
                "this connection was opened before a fork; fork before connecting, or use the spawn method"
            )

    def check(self) -> None:
        self.check_process()
        if asyncio.get_running_loop() is not self._loop:
            raise RollbookError("this connection belongs to another event loop; open one in each loop")
