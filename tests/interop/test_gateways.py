"""What both example gateways owe their callers, as real processes in front of a stand-in engine."""

import asyncio
import signal
import sys

import aiohttp
import pytest
from aiohttp import web
from openai.types import Model

from rollbook.discovery import register
from rollbook.discovery._support.http import serving_http
from tests.rig.ports import free_port
from tests.rig.processes import Process
from tests.rig.programs import BIN
from tests.rig.records import CARD
from tests.rig.waiting import eventually

pytestmark = pytest.mark.interop


def start(kind, port, env):
    if kind == "aiohttp":
        return Process(sys.executable, "examples/gateway.py", "--listen", f"127.0.0.1:{port}", env=env)
    app = "--app-dir", "examples", "fastapi_gateway:app"
    return Process(BIN / "uvicorn", *app, "--host", "127.0.0.1", "--port", port, env=env)


async def refuses(port):
    try:
        (await asyncio.open_connection("127.0.0.1", port))[1].close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("kind", ["aiohttp", "fastapi"])
async def test_a_gateway_bears_odd_callers_and_finishes_its_streams_on_sigterm(cluster, etcd, kind):
    port, may_finish = free_port(), asyncio.Event()

    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"first ")
        await may_finish.wait()
        await response.write(b"last")
        return response

    engine = web.Application()
    engine.router.add_post("/v1/completions", stream)
    async with (
        serving_http(engine, "127.0.0.1:0") as address,
        register(etcd, "default.backend.generate", CARD, url=f"http://{address}"),
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
    ):
        with start(kind, port, {"ETCD_ENDPOINTS": cluster.endpoints, "GATEWAY_SCOPE": "default"}) as gateway:
            await gateway.says(f"127.0.0.1:{port}")
            _, half_sent = await asyncio.open_connection("127.0.0.1", port)
            half_sent.write(b"POST /v1/completions HTTP/1.1\r\nHost: gateway\r\nContent-Length: 9\r\n\r\n{")
            async with session.get("/v1/models") as listed:
                assert [Model.model_validate(each).id for each in (await listed.json())["data"]] == [CARD.name]
            half_sent.close()

            saved_by_an_editor = f'{{"model": "{CARD.name}"}}'.encode("utf-8-sig")
            headers = {"Content-Type": "application/json; charset=typo"}
            async with session.post("/v1/completions", data=saved_by_an_editor, headers=headers) as answer:
                gateway.signal(signal.SIGTERM)
                await eventually(lambda: refuses(port))
                may_finish.set()
                assert await answer.read() == b"first last"
            await gateway.exits(20)
            assert "Traceback" not in gateway.err
