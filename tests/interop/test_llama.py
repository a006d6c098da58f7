"""Real llama-servers behind sidecars."""

import os
import signal
import sys
from contextlib import ExitStack, suppress

import aiohttp
import anyio
import pytest

from rollbook.watchers import watch
from tests.rig.llama import Llama, chat, is_whole, write_tiny_adapter
from tests.rig.load import under_load
from tests.rig.ports import free_port
from tests.rig.processes import Process, children, rollbook, run
from tests.rig.programs import conda
from tests.rig.sidecars import sidecar
from tests.rig.waiting import becomes, eventually, live_with, until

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
                    frozenset(),  # A request can't choose its adapter by name.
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


@pytest.mark.parametrize("flag, expected", [("--embeddings", "Embedding"), ("--reranking", "Rerank")])
async def test_a_server_that_generates_no_text_has_its_type(etcd, model, flag, expected):
    llama = Llama(model, flag)
    with Process(*llama.command):
        async with watch(etcd) as fleet, sidecar(etcd, llama.url):
            assert (await becomes(fleet, "ready")).card.model_type == expected


@pytest.mark.parametrize(
    "flags, env, expected",
    [(["--embeddings"], {}, "Embedding"), (["--pooling", "rank"], {"LLAMA_ARG_EMBEDDINGS": "1"}, "Rerank")],
)
async def test_one_that_is_already_asleep_has_its_type_and_sleeps_on(etcd, model, flags, env, expected):
    async def is_sleeping():
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"{llama.url}/props") as response:
                return (await response.json()).get("is_sleeping")

    llama = Llama(model, "--sleep-idle-seconds", "1", *flags)
    with Process(*llama.command, env=env):
        await eventually(is_sleeping)
        async with watch(etcd) as fleet, sidecar(etcd, llama.url):
            assert (await becomes(fleet, "ready")).card.model_type == expected
            assert await is_sleeping()


@pytest.mark.parametrize("autoload", [True, False])
async def test_a_routers_models_are_workers_of_their_own(cluster, etcd, model, tmp_path, autoload):
    for name in "one", "two":
        (tmp_path / f"{name}.gguf").symlink_to(model)
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags = "--host", "127.0.0.1", "--port", port, "--offline", *["--no-models-autoload"] * (not autoload)
    with Process(conda("llama-server"), "--models-dir", tmp_path, *flags, env={"LLAMA_CACHE": str(tmp_path / "none")}):
        async with watch(etcd) as fleet, sidecar(etcd, url), aiohttp.ClientSession() as session:
            if not autoload:
                await becomes(fleet, "starting", lambda each: "a worker of its own" in each.reason)
                await session.post(f"{url}/models/load", json={"model": "two"})
            found = await until(fleet, lambda s: len(s.workers) == 1 + autoload and not s.excluded)
            assert {(w.model, w.aliases) for w in found.workers.values()} == {("two", ()), *[("one", ())] * autoload}
            async with session.get(f"{url}/v1/models") as listed:
                assert (await listed.json())["data"][0]["status"]["value"] == "unloaded"  # No probe has loaded it.
            assert await is_whole(await session.post(f"{url}/v1/chat/completions", json=chat(5) | {"model": "two"}))
            assert (await run("explain", url, etcd=cluster.endpoints)).out.count("is routable") == 1 + autoload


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
            async with under_load(await gateway.says("listening on"), chat(150)) as load:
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
            assert len(load.failed) <= 6 and {each.worker for each in load.failed} <= {ids[llamas[0].url]}, load.failed
            print(f"{load.served.total()} requests were served, and {len(load.failed)} failed")
