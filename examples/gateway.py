"""An OpenAI-compatible streaming gateway.

    python examples/gateway.py --scope prod --listen 127.0.0.1:8080

It has no authentication of its own, and passes each caller's Authorization header on to the engine.
"""

import argparse
import asyncio
import json
import re
import signal
from functools import partial

import aiohttp
from aiohttp import web

from rollbook.discovery import connect
from rollbook.watchers import Selector, Watch, Worker, watch
from rollbook.watchers.routing import NoMatch, Pool, Ticket, UnknownModel, WorkerLost, model_names, pool

WHOLE = Selector(role="aggregated")  # Workers that answer a request by themselves.
TURNED_AWAY = re.compile(rb'data: {"error".*"code": ?503')  # How a paused vLLM refuses a streamed request.
Session = aiohttp.ClientSession


async def open_session(worker: Worker) -> Session:
    # No kept connections: llama-server closes one after each stream, and a POST sent on it just then would fail.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return Session(
        connector=connector, timeout=aiohttp.ClientTimeout(sock_connect=2), cookie_jar=aiohttp.DummyCookieJar()
    )


def refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)


async def forward(workers: Pool[Session], request: web.Request) -> web.StreamResponse:
    body = await request.read()
    try:
        where = Selector(model=str(json.loads(body)["model"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        return refusal(400, "the body must be JSON with a model")
    headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if name in request.headers}

    async def send(ticket: Ticket[Session]) -> tuple[aiohttp.ClientResponse, bytes]:
        answer = await ticket.client.post(ticket.worker.url + request.path, data=body, headers=headers)
        ticket.on_release(answer.close)
        first = await answer.content.readany()
        if answer.status == 503 or TURNED_AWAY.match(first):
            raise WorkerLost(ticket.worker, "it takes no requests")
        return answer, first

    try:
        ticket, (answer, first) = await workers.start(send, where, key=request.headers.get("X-Session"), timeout=2)
    except UnknownModel:
        return refusal(404, f"there is no model {where.model!r}")
    except NoMatch:
        return refusal(503, f"no worker serves {where.model!r}")
    except WorkerLost:
        return refusal(502, "each worker that was tried has failed")
    head = {"Content-Type": answer.content_type, "X-Worker": ticket.worker.id}
    response = web.StreamResponse(status=answer.status, headers=head)
    try:
        await response.prepare(request)
        await response.write(first)
        async for chunk in ticket.stream(answer.content.iter_any()):
            await response.write(chunk)
    except ConnectionError:  # Of either side. Half an answer can't be taken back; a cut connection tells the caller.
        if request.transport:
            request.transport.abort()
    finally:
        ticket.release()
    return response


async def list_models(fleet: Watch, _: web.Request) -> web.Response:
    names = model_names(fleet.current, WHOLE)
    listed = [{"id": name, "object": "model", "created": 0, "owned_by": "rollbook"} for name in names]
    return web.json_response({"object": "list", "data": listed})


async def main(scope: str, host: str, port: int) -> None:
    async with connect() as etcd, watch(etcd, scope) as fleet:
        async with pool(fleet, open_session, WHOLE) as workers:
            app = web.Application(client_max_size=32 << 20)
            app.router.add_get("/v1/models", partial(list_models, fleet))
            for path in ("chat/completions", "completions", "embeddings"):
                app.router.add_post(f"/v1/{path}", partial(forward, workers))
            runner = web.AppRunner(app, handler_cancellation=True)
            await runner.setup()
            stop = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            try:
                await web.TCPSite(runner, host, port).start()
                print(f"listening on {host}:{runner.addresses[0][1]}", flush=True)
                await stop.wait()
            finally:
                await runner.cleanup()  # It first lets the requests in flight finish.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scope", default="default")
    parser.add_argument("--listen", default="127.0.0.1:8080")
    arguments = parser.parse_args()
    listen_host, _, listen_port = arguments.listen.rpartition(":")
    asyncio.run(main(arguments.scope, listen_host, int(listen_port)))
