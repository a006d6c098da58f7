"""The official `openai` client, through the FastAPI example under uvicorn, to real llama-servers."""

import os
import signal
import socket
from contextlib import ExitStack

import aiohttp
import grpc
import openai
import pytest

from rollbook.watchers import watch
from rollbook.watchers.routing.pool.connection_errors import fault_in
from tests.rig.llama import Llama
from tests.rig.ports import free_port
from tests.rig.processes import Process, children, rollbook
from tests.rig.programs import BIN
from tests.rig.waiting import eventually, live_with

pytestmark = pytest.mark.interop

ENDLESS = 15_000


def ask(client, tokens, **options):
    usual = {"model": "tiny", "messages": [{"role": "user", "content": "hello"}], "stream": True}
    return client.chat.completions.create(max_tokens=tokens, extra_body={"ignore_eos": True}, **usual | options)


async def served_by(client, requests=6):
    """The workers that gave whole answers. Any other answer fails."""
    ids = set()
    for _ in range(requests):
        stream = await ask(client, 8)
        assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"
        ids.add(stream.response.headers["X-Worker"])
    return ids


@pytest.mark.parametrize("host", ["refusing", "silent"])
async def test_each_clients_failure_to_connect_is_recognised(host):
    async def with_aiohttp():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=0.2)) as session:
            await session.get(f"http://{address}")

    async def with_openai():
        async with openai.AsyncOpenAI(base_url=f"http://{address}", api_key="x", max_retries=0, timeout=0.2) as client:
            await client.models.list()

    async def with_grpc():
        async with grpc.aio.insecure_channel(address) as channel:
            await channel.unary_unary("/a/b")(b"")

    with socket.socket() as server, socket.socket() as filler:
        server.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.getsockname()[1]}"
        if host == "silent":  # With a full backlog, Linux drops a connect as a lost host would.
            server.listen(0)
            filler.connect(server.getsockname())
        expected = {with_aiohttp: "unreachable", with_openai: "unreachable"}
        for call, fault in (expected if host == "silent" else expected | {with_grpc: "broken"}).items():
            with pytest.raises((aiohttp.ClientError, openai.APIError, grpc.RpcError)) as raised:
                await call()
            assert fault_in(raised.value) == fault


async def test_it_streams_across_a_hang_up_a_kill_and_a_restart_with_etcd_down(cluster, etcd, model, tmp_path):
    llamas, port, env = [Llama(model) for _ in range(3)], free_port(), {"ETCD_ENDPOINTS": cluster.endpoints}
    uvicorn = BIN / "uvicorn", "--app-dir", "examples", "fastapi_gateway:app", "--host", "127.0.0.1", "--port", port
    client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    async def start_gateway():
        cached = env | {"ROLLBOOK_CACHE_DIR": str(tmp_path)}
        started = stack.enter_context(Process(*uvicorn, "--workers", 2, env=cached))
        await eventually(lambda: started.err.count("Application startup complete") == 2, 60)
        return started

    def cancelled():
        """By the engines' logs. Polling /slots would keep them from noticing a hang-up."""
        return sum(each.err.count("cancel task") for each in sidecars.values())

    with ExitStack() as stack:
        sidecars = {
            each.url: stack.enter_context(rollbook("register", "--url", each.url, "--", *each.command, env=env))
            for each in llamas
        }
        async with watch(etcd) as fleet:
            urls = {worker.id: worker.url for worker in (await live_with(fleet, 3)).workers.values()}
        gateway = await start_gateway()
        assert await served_by(client) == urls.keys()
        assert [each.id async for each in client.models.list()] == ["tiny"]
        with pytest.raises(openai.NotFoundError):
            await ask(client, 8, model="typo")

        async with await ask(client, ENDLESS):
            assert cancelled() == 0
        await eventually(lambda: cancelled() == 1)
        with pytest.raises(openai.APITimeoutError):  # It hangs up before any answer has begun.
            await ask(client, ENDLESS, stream=False, timeout=1)
        await eventually(lambda: cancelled() == 2)

        stream = await ask(client, ENDLESS)
        os.kill(children(sidecars[urls.pop(stream.response.headers["X-Worker"])].pid)[0], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="the worker was lost"):
            _ = [chunk async for chunk in stream]
        assert await served_by(client) == urls.keys()

        cluster.kill()
        gateway.signal(signal.SIGTERM)
        await gateway.exits(20)  # A leaked ticket would hold its pool open for 30 s.
        assert "Traceback" not in gateway.err
        gateway = await start_gateway()
        assert await served_by(client) == urls.keys() and gateway.err.count("starting from the cached view") == 2

        os.kill(children(sidecars[urls.popitem()[1]].pid)[0], signal.SIGKILL)  # Nobody can tell the gateway now.
        assert await served_by(client) == urls.keys()
        await client.close()
