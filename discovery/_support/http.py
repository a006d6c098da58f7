"""HTTP plumbing. aiohttp is imported only where it is used, so that a watch client doesn't pay for it."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ssl import SSLContext
from typing import TYPE_CHECKING

import anyio

from ..errors import InvalidInput
from .accepting import Acceptor

if TYPE_CHECKING:
    from aiohttp import ClientResponse, web
    from aiohttp.typedefs import Handler

MAX_BODY_BYTES = 32 << 20


async def read_body(response: "ClientResponse") -> bytes:
    body = bytearray()
    while chunk := await response.content.readany():
        body += chunk
        check_body_size(body)
    return bytes(body)


def check_body_size(body: bytearray) -> None:
    if len(body) > MAX_BODY_BYTES:
        raise InvalidInput(f"an HTTP answer is larger than {MAX_BODY_BYTES >> 20} MiB")


@asynccontextmanager
async def serving_http(
    app: "web.Application", address: str, tls: SSLContext | None = None, max_connections: int = sys.maxsize
) -> AsyncIterator[str]:
    """Gives the address, with the port that was chosen if it was 0."""
    from aiohttp import web

    async def keep_few_idle(_: web.Request, response: web.StreamResponse) -> None:
        if len(handlers.connections) > max_connections // 8:
            response.force_close()
            response.headers["Connection"] = "close"

    @web.middleware
    async def keep(request: web.Request, handler: "Handler") -> web.StreamResponse:
        acceptor.keep(request.protocol)
        return await handler(request)

    app.middlewares.insert(0, keep)
    app.on_response_prepare.append(keep_few_idle)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    assert runner.server
    handlers = runner.server
    acceptor = Acceptor(handlers, tls, lambda: max_connections - len(handlers.connections))
    try:
        async with acceptor.listening(address) as bound:
            yield bound
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()
