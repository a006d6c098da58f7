"""HTTP plumbing. aiohttp is imported only where it is used, so that a watch client doesn't pay for it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ssl import SSLContext
from typing import TYPE_CHECKING

import anyio

from ..errors import InvalidInput

if TYPE_CHECKING:
    from aiohttp import ClientResponse, web

MAX_BODY_BYTES = 32 << 20


async def read_body(response: "ClientResponse") -> bytes:
    body = bytearray()
    while chunk := await response.content.readany():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise InvalidInput(f"an HTTP answer is larger than {MAX_BODY_BYTES >> 20} MiB")
    return bytes(body)


@asynccontextmanager
async def serving_http(app: "web.Application", address: str, tls: SSLContext | None = None) -> AsyncIterator[str]:
    """Gives the address, with the port that was chosen if it was 0."""
    from aiohttp import web

    host, _, port = address.rpartition(":")
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host.strip("[]"), int(port), ssl_context=tls).start()
        except OSError as error:
            raise InvalidInput(f"can't listen on {address}: {error.strerror}") from None
        yield f"{host}:{runner.addresses[0][1]}"
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()
