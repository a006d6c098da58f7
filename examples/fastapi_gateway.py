"""An OpenAI-compatible streaming gateway on FastAPI. `test_fastapi_gateway.py` tests it with no etcd.

    pip install fastapi uvicorn
    GATEWAY_SCOPE=prod ROLLBOOK_CACHE_DIR=~/.cache/gateway uvicorn --app-dir examples fastapi_gateway:app

It has no authentication of its own, and passes each caller's Authorization header on to the engine.
"""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import aiohttp
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect

from rollbook.discovery import connect
from rollbook.watchers import Selector, Worker, watch
from rollbook.watchers.routing import NoMatch, Pool, QueueFull, Ticket, UnknownModel, WorkerLost, model_names, pool
from rollbook.watchers.testing import MemoryFleet

WHOLE = Selector(role="aggregated")  # Workers that answer a request by themselves.
MAX_BODY = 32 << 20
TURNED_AWAY = re.compile(rb'data: {"error".*"code": ?503')  # How a paused vLLM refuses a streamed request.
Session = aiohttp.ClientSession


async def open_session(worker: Worker) -> Session:
    # No kept connections: llama-server closes one after each stream, and a POST sent on it just then would fail.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_connect=2)
    return Session(connector=connector, timeout=timeout, cookie_jar=aiohttp.DummyCookieJar())


def refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message}}, status)


async def forward(request: Request) -> Response:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY:
                return refusal(413, f"the body is larger than {MAX_BODY >> 20} MiB")
        model = str(json.loads(body)["model"])
    except ClientDisconnect:
        return Response(status_code=499)
    except (ValueError, KeyError, TypeError, RecursionError):
        return refusal(400, "the body must be JSON with a model")
    try:
        return await unless_hung_up(request, answer_to(request, model, bytes(body)))
    except UnknownModel:
        return refusal(404, f"there is no model {model!r}")
    except NoMatch:
        return refusal(503, f"no worker serves {model!r} just now")
    except QueueFull:
        return refusal(429, f"too many requests are waiting for {model!r}")
    except WorkerLost:
        return refusal(502, "each worker that was tried has failed")


async def answer_to(request: Request, model: str, body: bytes) -> Response:
    workers: Pool[Session] = request.state.workers
    path = request.scope["route"].path  # The URL's own path starts with any --root-path.
    headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if name in request.headers}

    async def send(ticket: Ticket[Session]) -> Response:
        answer = await ticket.client.post(ticket.worker.url + path, data=body, headers=headers)
        ticket.on_release(answer.close)
        first = await answer.content.readany()
        if answer.status == 503 or TURNED_AWAY.match(first):
            raise WorkerLost(ticket.worker, "it takes no requests")
        head = {"Content-Type": answer.content_type, "X-Worker": ticket.worker.id}
        if answer.content_type == "text/event-stream":
            return StreamingResponse(events(first, ticket.stream(answer.content.iter_any())), answer.status, head)
        return Response(first + await answer.content.read(), answer.status, head)

    # To keep prompts that start alike on one worker, give `prompt_prefix` of the body as the affinity.
    ticket, response = await workers.start(
        send, Selector(model=model), affinity=request.headers.get("X-Session"), timeout=2
    )
    response.background = BackgroundTask(ticket.release)
    return response


async def events(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    try:
        async for chunk in rest:
            yield chunk
    except WorkerLost:  # Half an answer can't be taken back. OpenAI's clients raise on this event.
        yield b'\n\ndata: {"error": {"message": "the worker was lost"}}\n\n'


async def unless_hung_up(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """FastAPI lets a handler run on when its client has gone, and the engine would work for nobody."""
    working, hung_up = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, hung_up], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else Response(status_code=499)
    finally:
        working.cancel()
        hung_up.cancel()


async def list_models(request: Request) -> Response:
    names = model_names(request.state.fleet.current, WHOLE)
    listed = [{"id": name, "object": "model", "created": 0, "owned_by": "rollbook"} for name in names]
    return JSONResponse({"object": "list", "data": listed})


def make_app(scope: str = "default", memory: MemoryFleet | None = None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, object]]:
        async with nullcontext(memory) if memory else connect() as source, watch(source, scope) as fleet:
            async with pool(fleet, open_session, WHOLE) as workers:
                yield {"fleet": fleet, "workers": workers}

    app = FastAPI(lifespan=lifespan)
    app.get("/v1/models")(list_models)
    for path in ("chat/completions", "completions", "embeddings"):
        app.post(f"/v1/{path}")(forward)
    return app


app = make_app(os.environ.get("GATEWAY_SCOPE", "default"))
