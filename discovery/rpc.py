"""grpc.aio made safe under anyio, and the addresses that it takes."""

import asyncio
import os
from collections.abc import Awaitable
from typing import TypeVar
from urllib.parse import urlsplit

import grpc
from anyio.lowlevel import checkpoint_if_cancelled

from .errors import InvalidInput, RollbookError, Unreachable

T = TypeVar("T")

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # Equal channels would otherwise share one dead socket, and its reconnect backoff of up to 120 s.
    ("grpc.use_local_subchannel_pool", 1),
    # `http_proxy` is meant for the internet, not for the cluster's own services.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
)


def open_channel(address: str, credentials: grpc.ChannelCredentials | None = None) -> grpc.aio.Channel:
    target = f"dns:///{address}"  # Or a host named `unix` would be read as a scheme.
    if credentials is None:
        return grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
    return grpc.aio.secure_channel(target, credentials, _CHANNEL_OPTIONS)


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
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Home:
    """The process and event loop that a connection belongs to. Elsewhere, grpc.aio hangs or crashes."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.get_running_loop()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.forked:
            raise RollbookError(
                "this connection was opened before a fork; connect after forking, or use the spawn method"
            )

    def check(self) -> None:
        self.check_process()
        if asyncio.get_running_loop() is not self._loop:
            raise RollbookError("this connection belongs to another event loop; open one in each loop")
