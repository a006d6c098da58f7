"""Real llama-servers behind sidecars."""

import os
import signal
import sys
from collections import Counter
from contextlib import ExitStack, asynccontextmanager

import aiohttp
import anyio
import pytest

from rollbook.discovery._support.tasks import task_group
from rollbook.watchers import watch
from tests.rig.llama import Llama, chat, is_whole, write_tiny_adapter
from tests.rig.processes import Process, children, rollbook, run
from tests.rig.waiting import becomes, eventually, live_with

pytestmark = pytest.mark.interop


async def test_load_ready_freeze_kill_restart_cordon_and_drain(cluster, etcd, model, tmp_path):
    llama = Llama(model, "--metrics", "--api-key", "hunter2", "--lora", write_tiny_adapter(tmp_path / "sql.gguf"))
    env = {"ETCD_ENDPOINTS": cluster.endpoints, "ROLLBOOK_ENGINE_API_KEY": "hunter2"}
    async with watch(etcd) as fleet, aiohttp.ClientSession(headers={"Authorization": "Bearer hunter2"}) as session:
        with rollbook("register", "--url", llama.url, "--hang-timeout", "4", env=env):
            await becomes(fleet, "starting", lambda each: "nothing listens" in each.reason)
            # It waits for a writer of this pipe while it loads, which makes a long load out of a tiny model.
            os.mkfifo(stuck := tmp_path / "stuck.gguf")
            with Process(*llama.command, "--model", stuck):
                await becomes(fleet, "starting", lambda each: "503" in each.reason)
            with Process(*llama.command) as engine:
                first = await becomes(fleet, "ready")
                config = first.runtime_config
                assert (first.model, first.adapters, config.max_num_seqs, config.context_length) == (
                    "tiny",
                    {"sql"},
                    4,
                    16384,
                )
                engine.signal(signal.SIGSTOP)
                await becomes(fleet, "unhealthy")
                engine.signal(signal.SIGCONT)
                assert (await becomes(fleet, "ready")).incarnation == first.incarnation
                engine.kill()
                await becomes(fleet, "gone")
            with Process(*llama.command):
                assert (await becomes(fleet, "ready")).incarnation != first.incarnation
                await run("cordon", llama.url, "--yes", env=env)
                await becomes(fleet, "cordoned")
                await run("uncordon", llama.url, env=env)
                await becomes(fleet, "ready")
                endless = await session.post(f"{llama.url}/v1/chat/completions", json=chat(16_000))
                with rollbook("drain", llama.url, "--yes", env=env) as draining:
                    await draining.says("1 in flight")
                    endless.close()
                    assert await draining.exits() == 0 and draining.out.endswith("idle\n")


async def test_probes_let_it_fall_asleep_and_do_not_wake_it(cluster, etcd, model):
    llama = Llama(model, "--metrics", "--sleep-idle-seconds", "2")
    async with watch(etcd) as fleet, aiohttp.ClientSession() as session:
        with rollbook(
            "register", "--url", llama.url, "--probe-interval", "0.1", "--", *llama.command, etcd=cluster.endpoints
        ):
            await becomes(fleet, "paused")
            await run("drain", llama.url, etcd=cluster.endpoints)
            assert (await (await session.get(f"{llama.url}/props")).json())["is_sleeping"]
            await run("uncordon", llama.url, etcd=cluster.endpoints)
            await run("broadcast", "default", "GET", "/metrics", "--include-resting", etcd=cluster.endpoints)
            await becomes(fleet, "ready")


class Load:
    def __init__(self):
        self.served, self.failed, self.running = Counter(), [], True

    async def keep_asking(self, session, url):
        while self.running:
            worker = None
            try:
                async with session.post(url, json=chat(150)) as response:
                    worker = response.headers.get("X-Worker")
                    assert response.status == 200, await response.text()
                    assert await is_whole(response)
                self.served[worker] += 1
            except (aiohttp.ClientError, AssertionError) as error:
                self.failed.append((worker, repr(error)))

    async def reaches(self, workers):
        before = self.served.copy()
        await eventually(lambda: len(self.served - before) == workers, timeout=60)


@asynccontextmanager
async def under_load(address, clients=6):
    load = Load()
    async with aiohttp.ClientSession() as session, task_group() as tasks:
        for _ in range(clients):
            tasks.start_soon(load.keep_asking, session, f"http://{address}/v1/chat/completions")
        yield load
        load.running = False


async def test_the_gateway_loses_no_request_to_a_rolling_restart_or_a_wipe(cluster, etcd, model):
    llamas, env = (
        [Llama(model, *flags) for flags in (["--metrics"], ["--metrics"], [])],
        {"ETCD_ENDPOINTS": cluster.endpoints},
    )
    with ExitStack() as stack:

        def start(llama):
            return stack.enter_context(rollbook("register", "--url", llama.url, "--", *llama.command, env=env))

        sidecars = list(map(start, llamas))
        gateway = stack.enter_context(
            Process(sys.executable, "examples/gateway.py", "--listen", "127.0.0.1:0", env=env)
        )
        async with watch(etcd) as fleet:
            ids = {worker.url: worker.id for worker in (await live_with(fleet, 3)).workers.values()}
            async with under_load(await gateway.says("listening on")) as load:
                for number, llama in enumerate(llamas):
                    await load.reaches(3)
                    sidecars[number].signal(signal.SIGTERM)
                    assert await sidecars[number].exits() == 0
                    sidecars[number] = start(llama)
                    await live_with(fleet, 3)
                await load.reaches(3)
                assert load.failed == []

                cluster.wipe()
                await load.reaches(3)
                await anyio.to_thread.run_sync(cluster.start)
                await eventually(lambda: len(cluster.keys("v1/instances/")) == 3)
                await live_with(fleet, 3)
                await load.reaches(3)
                assert load.failed == []

                os.kill(children(sidecars[0].pid)[0], signal.SIGKILL)
                assert await sidecars[0].exits() == 128 + signal.SIGKILL
                await load.reaches(2)
            assert len(load.failed) <= 6 and {worker for worker, _ in load.failed} <= {ids[llamas[0].url]}, load.failed
            print(f"{load.served.total()} requests were served, and {len(load.failed)} failed")
