"""vLLM's other frontend and flags, and two of it behind the example gateway."""

import os
import signal
import sys
import time
from contextlib import ExitStack, asynccontextmanager

import anyio
import pytest

from rollbook.discovery._support.tasks import background
from rollbook.watchers import drain, uncordon
from tests.rig.llama import chat
from tests.rig.load import under_load
from tests.rig.processes import Process, frozen, rollbook
from tests.rig.traffic import traffic
from tests.rig.waiting import becomes, live_with

from .servers import START_TIMEOUT, Vllm, descendant

pytestmark = [pytest.mark.engines, pytest.mark.timeout(500)]


@asynccontextmanager
async def beside(cluster, engine, interval=0.5):
    flags = "--url", engine.url, "--hang-timeout", 10, "--probe-interval", interval, "--drain-timeout", 120
    with Process(*engine.command, env=engine.env) as process, rollbook("register", *flags, etcd=cluster.endpoints):
        async with traffic(cluster.endpoints) as clients:
            await clients.fleet.wait_for(lambda now: now.workers, START_TIMEOUT)
            yield process, clients


async def notices_a_frozen_core(engine, process, clients):
    with frozen(descendant(process.pid, engine.core)):
        request = await clients.send(engine.request(2), until="sent")
        await becomes(clients.fleet, "unhealthy")
        assert await request.result() == "cancelled"
    await becomes(clients.fleet, "ready")


async def test_the_rust_frontend(cluster):
    engine = Vllm("vllm-0.36.0", False)
    engine.env |= {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_SERVER_DEV_MODE": "1"}
    async with beside(cluster, engine) as (process, clients):
        async with clients.session.get(f"{engine.url}/v1/models") as response:
            assert (await response.json())["data"][0]["owned_by"] == "vllm-frontend-rs"
        for rest, wake in ("/sleep?level=0", "/resume"), ("/sleep?level=1", "/wake_up"), ("/pause", "/resume"):
            await clients.post(engine.url + rest)
            await becomes(clients.fleet, "paused")
            await clients.post(engine.url + wake)
            await becomes(clients.fleet, "ready")
        await notices_a_frozen_core(engine, process, clients)
        request = await clients.send(engine.request(4, [100] * engine.long_prompt), until="sent")
        assert [each.phase for each in await drain(clients.etcd, engine.url, force=True)] == ["idle"]
        with anyio.fail_after(0.5):
            assert await request.result() == "whole"


@pytest.mark.parametrize("version", ["vllm-0.33.0", "vllm-0.36.0"])
async def test_each_pause_is_seen_and_a_core_that_hangs_and_dies_lets_it_exit(cluster, version):
    engine = Vllm(version, True)
    async with beside(cluster, engine, interval=2) as (process, clients):
        for mode in "keep", "wait", "abort":
            await clients.send(engine.request(engine.endless if mode == "abort" else 3 * engine.tokens))
            await anyio.sleep(5)  # The sidecar learns that it is busy, and that shows nowhere.
            async with background() as tasks:
                started = time.monotonic()
                if mode == "wait":  # The call ends only with the running request.
                    tasks.start_soon(clients.post, f"{engine.url}/pause?mode=wait")
                    while clients.fleet.current.workers:
                        await clients.post(f"{engine.url}/v1/completions", engine.request(1))
                else:
                    await clients.post(f"{engine.url}/pause?mode={mode}&clear_cache=false")
                await becomes(clients.fleet, "paused")
                print(f"mode={mode} was seen after {time.monotonic() - started:.2f} s")
            await clients.post(f"{engine.url}/resume")
            await becomes(clients.fleet, "ready")
        await clients.send(engine.request(engine.endless))
        os.kill(core := descendant(process.pid, engine.core), signal.SIGSTOP)
        await becomes(clients.fleet, "unhealthy")
        os.kill(core, signal.SIGKILL)
        await process.exits(60)


async def test_without_stats_and_with_a_sigterm_of_its_own(cluster):
    engine = Vllm("vllm-0.33.0", False, "--disable-log-stats", "--shutdown-timeout", "120")
    async with beside(cluster, engine) as (process, clients):
        assert "--disable-log-stats" in (await becomes(clients.fleet, "ready")).lifecycle.caveats[0]
        assert [each.phase for each in await drain(clients.etcd, engine.url, force=True)] == ["unknown"]
        await uncordon(clients.etcd, engine.url)
        await becomes(clients.fleet, "ready")
        await notices_a_frozen_core(engine, process, clients)
        request = await clients.send(engine.request(2 * engine.tokens))
        process.signal(signal.SIGTERM)
        await live_with(clients.fleet, 0)
        assert not request.ended.is_set()
        assert await request.result() == "whole"


async def test_two_api_servers_on_one_port(cluster):
    engine = Vllm("vllm-0.36.0", False, "--api-server-count", "2")
    async with beside(cluster, engine) as (process, clients):
        for _ in range(3):  # Either of them may get the request, and either the probes.
            request = await clients.send(engine.request(engine.tokens))
            assert [each.phase for each in await drain(clients.etcd, engine.url, force=True)] == ["idle"]
            with anyio.fail_after(0.5):
                assert await request.result() == "whole"
            await uncordon(clients.etcd, engine.url)
            await becomes(clients.fleet, "ready")
        await notices_a_frozen_core(engine, process, clients)


async def test_an_embedding_model(cluster):
    engine = Vllm("vllm-0.33.0", False, "--runner", "pooling", "--convert", "embed")
    async with beside(cluster, engine) as (_, clients):
        assert (await becomes(clients.fleet, "ready")).card.model_type == "Embedding"
        assert [each.phase for each in await drain(clients.etcd, engine.url, force=True)] == ["idle"]


async def test_the_gateway_loses_no_request_to_a_pause_or_a_stop(cluster):
    """The sidecars have their default time-outs."""
    engines, env = [Vllm("vllm-0.33.0", True), Vllm("vllm-0.36.0", True)], {"ETCD_ENDPOINTS": cluster.endpoints}
    with ExitStack() as stack:
        sidecars = [
            stack.enter_context(rollbook("register", "--url", each.url, "--", *each.command, env=env | each.env))
            for each in engines
        ]
        gateway = Process(sys.executable, "examples/gateway.py", "--listen", "127.0.0.1:0", env=env)
        address = await stack.enter_context(gateway).says("listening on")
        async with traffic(cluster.endpoints) as clients:
            await clients.fleet.wait_for(lambda now: len(now.workers) == 2, START_TIMEOUT)
            async with under_load(address, chat(6) | {"model": "smol"}, clients=4) as load:
                for engine in engines:
                    await load.reaches(2, times=2)
                    await clients.post(f"{engine.url}/pause")
                    paused = time.monotonic()
                    await becomes(clients.fleet, "paused")
                    await load.reaches(1, times=8)
                    # vLLM itself aborts what runs when it is paused.
                    assert [each for each in load.failed if each.sent > paused] == [] and len(load.failed) <= 4
                    load.failed.clear()
                    await clients.post(f"{engine.url}/resume")
                    await live_with(clients.fleet, 2)
                await load.reaches(2, times=2)
                sidecars[0].signal(signal.SIGTERM)
                assert await sidecars[0].exits() == 0
                await load.reaches(1, times=8)
            assert load.failed == []
            print(f"{load.served.total()} requests were served")
