"""HTTP requests for `broadcast`."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from rollbook.discovery._support.decoding import UNREADABLE
from rollbook.discovery._support.http import read_body
from rollbook.discovery.errors import InvalidInput, RollbookError

from ..fleet.entries import Worker


class HttpError(RollbookError):
    """A worker answered with a status outside 2xx, or with a body that says that it failed."""

    def __init__(self, message: str, status: int = 0, body: Any = None) -> None:
        super().__init__(message)
        self.status, self.body = status, body


@asynccontextmanager
async def http_request(method: str, path: str, **options: Any) -> AsyncIterator[Callable[..., Awaitable[Any]]]:
    """A `call` for `broadcast` that sends one HTTP request, and gives the answer's JSON or text.

    `options`, and a broadcast's `arguments`, go to aiohttp: `json`, `params`, `headers` and so on. A
    status outside 2xx is an `HttpError`, and so is `{"success": false}`, which vLLM sends with a 200.
    """
    import aiohttp  # A watch client never pays for importing it.

    if not path.startswith("/") or not method.isalpha():
        raise InvalidInput(f"{method!r} {path!r} is not an HTTP method, and a path that starts with /")
    # aiohttp's public `request` takes any keyword, and hands it to this.
    parameters = inspect.signature(aiohttp.ClientSession._request).parameters.values()
    known = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} - {"allow_redirects"}
    if unknown := options.keys() - known:
        raise TypeError(f"http_request has no option {min(unknown)!r}; it takes {', '.join(sorted(known))}")

    async def call(worker: Worker, **arguments: Any) -> Any:
        if not worker.url.startswith(("http://", "https://")):
            raise HttpError(f"{worker.url} is not an HTTP address")
        async with session.request(method, worker.url + path, allow_redirects=False, **options | arguments) as response:
            data = await read_body(response)
        try:
            body = msgspec.json.decode(data)
        except UNREADABLE:
            body = data.decode(errors="replace")
        if response.status >= 300:
            raise HttpError(f"HTTP {response.status}", response.status, body)
        if isinstance(body, dict) and body.get("success") is False:
            raise HttpError(f"HTTP {response.status} with success: false", response.status, body)
        return body

    # The broadcast bounds both the number and the time. A kept connection may be one that the engine is just closing.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
    ) as session:
        yield call
