import os
import signal
import socket
import sys
from contextlib import asynccontextmanager
from itertools import count, repeat

import aiohttp
import anyio
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.rpc import grpc_server, serving_grpc
from rollbook.discovery._support.tasks import background, task_group
from rollbook.discovery.sidecar import run_sidecar
from rollbook.discovery.sidecar.config import worker_spec
from rollbook.watchers import drain, watch
from rollbook.watchers.fleet.entries import state_of
from tests.rig.ports import free_port
from tests.rig.processes import Process, finish, is_alive, rollbook, run
from tests.rig.records import record, stored
from tests.rig.standins import SGLang, StandIn, Vllm
from tests.rig.waiting import becomes, eventually, live_with, until


@pytest.fixture
async def fleet(etcd):
    async with watch(etcd) as watching:
        yield watching


@asynccontextmanager
async def sidecar(etcd, url, **fields):
    async with background() as tasks:
        tasks.start_soon(run_sidecar, etcd, [worker_spec({"url": url, "probe_interval": 0.05} | fields)], Latest(0))
        yield


async def probed_again(engine, times=5):
    before = engine.asked["/v1/models"]
    await eventually(lambda: engine.asked["/v1/models"] >= before + times)


async def test_vllms_card_follows_the_engine_and_is_written_only_on_change(cluster, etcd, fleet):
    async with Vllm().listening() as engine, sidecar(etcd, engine.url + "/v1", taints=["a"], role="decode"):
        first = await becomes(fleet, "ready")
        config = first.runtime_config
        assert (first.url, first.model, first.role, first.taints) == (engine.url, "llama", "decode", {"a"})
        assert (config.context_length, config.total_kv_blocks, config.data_parallel_size) == (8192, 2048, 2)
        assert (first.card.kv_cache_block_size, first.card.needs) == (16, (("prefill",),))
        revision = cluster.revision()
        await probed_again(engine)
        assert cluster.revision() == revision
        seen = record(fleet)
        engine.names, engine.adapters = ["llama", "chat"], ["sql"]
        await becomes(fleet, "ready", lambda w: (w.aliases, w.adapters) == (("chat",), {"sql"}))
        engine.started += 1  # It restarted between two probes.
        await becomes(fleet, "ready", lambda w: w.incarnation != first.incarnation)
        assert all(snapshot.workers for snapshot in seen)


async def test_sglangs_card_and_pause_with_a_key_that_never_reaches_etcd(etcd, fleet, tmp_path):
    (key_file := tmp_path / "key").write_text("hunter2\n")
    async with SGLang(key="hunter2").listening() as engine:
        async with sidecar(etcd, engine.url):
            await becomes(fleet, "starting", lambda each: "401; check ROLLBOOK_ENGINE_API_KEY" in each.reason)
        engine.mode = "prefill"
        async with sidecar(etcd, engine.url, api_key_file=str(key_file)):
            found = await becomes(fleet, "ready")
            config, bootstrap = found.runtime_config, found.runtime_config.disaggregated_endpoint
            assert (found.role, config.total_kv_blocks, config.max_num_seqs, config.data_parallel_size) == (
                "prefill",
                1024,
                48,
                2,
            )
            assert (bootstrap.bootstrap_host, bootstrap.bootstrap_port) == ("127.0.0.1", 8998)
            engine.asleep = True
            await becomes(fleet, "paused")
            engine.asleep, engine.weight_version = False, "7"
            await becomes(fleet, "ready", lambda w: w.runtime_config.runtime_data == {"weight_version": "7"})
            assert not any(b"hunter2" in value for value in (await stored(etcd)).values())
            assert not engine.asked.keys() & {"/health", "/health_generate"}


async def test_a_sidecar_beside_a_sleeping_engine_has_its_card_and_does_not_probe_it_awake(cluster, etcd, fleet):
    async with Vllm().listening() as engine:
        engine.asleep = True
        async with sidecar(etcd, engine.url):
            assert (await becomes(fleet, "paused")).worker.model == "llama"
            assert not engine.asked["/health_generate"] and cluster.keys("v1/instances/") == []
            engine.asleep = False
            await becomes(fleet, "ready")


@pytest.mark.parametrize("recent", [True, False], ids=["with /health_generate", "without"])
async def test_a_busy_vllm_stays_and_a_hung_one_goes(etcd, fleet, recent):
    async with Vllm().listening() as engine, sidecar(etcd, engine.url, hang_timeout=2):
        await becomes(fleet, "ready")
        seen, steps = record(fleet), count()
        engine.count_steps, engine.running = lambda: next(steps), 9
        engine.has_health_generate, engine.refusal = recent, "probe_timeout"
        await probed_again(engine, times=50)
        assert seen == []
        engine.count_steps = repeat(next(steps)).__next__
        assert ("probe_timeout" if recent else "no progress") in (await becomes(fleet, "unhealthy")).reason


async def test_any_openai_server_from_before_it_starts_until_after_it_dies(etcd, fleet):
    engine = StandIn()
    async with sidecar(etcd, engine.url, hang_timeout=2):
        await becomes(fleet, "starting", lambda each: "nothing listens" in each.reason)
        async with engine.listening():
            first = await becomes(fleet, "ready")
            engine.hung.set(True)
            assert "not answered for 2 s" in (await becomes(fleet, "unhealthy")).reason
            engine.hung.set(False)
            assert (await becomes(fleet, "ready")).incarnation == first.incarnation
        await becomes(fleet, "gone")
        async with engine.listening():
            await becomes(fleet, "unhealthy", lambda each: "must stay well" in each.reason)
            assert (await becomes(fleet, "ready")).incarnation != first.incarnation


@pytest.mark.parametrize("probe", ["tcp", "/"])
async def test_a_death_is_noticed_without_a_probe(etcd, fleet, probe, tmp_path):
    port = free_port()
    with Process(sys.executable, "-m", "http.server", "-b", "127.0.0.1", port, cwd=tmp_path) as engine:
        async with sidecar(etcd, f"http://127.0.0.1:{port}", model="m", probe=probe, probe_interval=3600):
            await becomes(fleet, "ready")
            engine.kill()
            await becomes(fleet, "gone")


async def test_the_grpc_probe(etcd, fleet):
    server, servicer = grpc_server(), health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    async with (
        serving_grpc(server, "127.0.0.1:0") as address,
        sidecar(etcd, f"http://{address}", model="m", probe="grpc:llm"),
    ):
        await becomes(fleet, "starting", lambda each: "NOT_FOUND" in each.reason)
        for status, state in [("SERVING", "ready"), ("NOT_SERVING", "unhealthy")]:
            await servicer.set("llm", getattr(health_pb2.HealthCheckResponse, status))
            await becomes(fleet, state)


@pytest.mark.parametrize("kind", [Vllm, SGLang])
async def test_drain_follows_the_engines_count(etcd, fleet, kind):
    counts = []
    async with kind().listening() as engine, sidecar(etcd, engine.url), task_group() as tasks:
        engine.running = 3
        await becomes(fleet, "ready")
        tasks.start_soon(lambda: drain(etcd, engine.url, force=True, progress=lambda now: counts.append(now.in_flight)))
        await eventually(lambda: 3 in counts)
        engine.running = 0
    assert counts[-2:] == [3, 0]


async def test_on_sigterm_it_withdraws_waits_stops_the_engine_and_revokes(cluster, fleet):
    async with Vllm().listening() as engine:
        engine.running = 1
        with rollbook(
            "register", "--url", engine.url, "--", "sh", "-c", "echo pid $$; exec sleep 600", etcd=cluster.endpoints
        ) as process:
            child = int(await process.says("pid"))
            await becomes(fleet, "ready")
            process.signal(signal.SIGTERM)
            await becomes(fleet, "draining")
            before = engine.asked["/metrics"]
            await eventually(lambda: engine.asked["/metrics"] > before + 5)
            assert is_alive(child)
            engine.running = 0
            assert await process.exits() == 0 and not is_alive(child) and cluster.keys() == cluster.leases() == []


async def test_it_meets_its_deadlines_with_etcd_frozen_and_an_engine_that_will_not_stop(cluster, fleet):
    async with Vllm().listening() as engine:
        engine.running = 1
        flags = ["--url", engine.url, "--drain-timeout", "1", "--stop-timeout", "1"]
        with rollbook(
            "register", *flags, "--", "sh", "-c", "trap '' TERM; echo pid $$; sleep 600", etcd=cluster.endpoints
        ) as process:
            child = int(await process.says("pid"))
            await becomes(fleet, "ready")
            cluster.members[0].freeze()
            process.signal(signal.SIGTERM)
            assert await process.exits(timeout=20) == 128 + signal.SIGKILL and not is_alive(child)


def blind(*more):
    return "register", "--url", "http://worker-1:8000", "--model", "m", "--probe", "none", *more


async def test_it_passes_on_a_childs_status_and_leaves_no_orphan(cluster):
    result = await run(*blind("--", "sh", "-c", "sleep 600 & echo $!; exit 7"), etcd=cluster.endpoints, status=7)
    await eventually(lambda: not is_alive(int(result.out)))
    assert "can't be run" in (await run(*blind("--", "/no/such/engine"), etcd=cluster.endpoints, status=2)).err
    assert cluster.keys() == []
    with rollbook(*blind("--", "sh", "-c", "sleep 600 & echo pid $!; wait"), etcd=cluster.endpoints) as process:
        grandchild = int(await process.says("pid"))
        await process.says("is ready")
        process.kill()
        await eventually(lambda: not is_alive(grandchild))


async def test_the_id_survives_a_restart_and_the_older_sidecar_stops(cluster):
    with rollbook(*blind(), etcd=cluster.endpoints) as older:
        name = await older.says("registered")
        with rollbook(*blind(), etcd=cluster.endpoints) as newer:
            assert await newer.says("registered") == name
            assert await older.exits() == 1 and "newer process" in older.err and len(cluster.keys()) == 3


async def test_several_workers_from_a_file_with_health_for_kubernetes_and_systemd(cluster, fleet, tmp_path):
    first, second, address = Vllm(), SGLang(), f"127.0.0.1:{free_port()}"
    (config := tmp_path / "workers.yaml").write_text(f"workers: [{{url: '{first.url}'}}, {{url: '{second.url}'}}]")

    async def status(path):
        async with aiohttp.request("GET", f"http://{address}{path}") as response:
            return response.status

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0rollbook-{os.getpid()}")
        env = {"NOTIFY_SOCKET": f"@rollbook-{os.getpid()}"}
        with rollbook("register", "--config", config, "--health", address, etcd=cluster.endpoints, env=env):
            async with first.listening():
                await live_with(fleet, 1)
                assert (await status("/livez"), await status("/readyz"), systemd.recv(100)) == (200, 503, b"WATCHDOG=1")
                async with second.listening():
                    await live_with(fleet, 2)
                    assert await status("/readyz") == 200
                    while b"READY=1" not in await anyio.to_thread.run_sync(systemd.recv, 100):
                        pass


async def test_a_group_of_sidecars_assembles_breaks_and_heals(cluster, fleet):
    place = ["--group", "g", "--parallel", "tp=16,devices_per_node=8"]
    follower = "register", *place, "--rank", "1", "--headless", "--ttl", "2", "--", "sleep", "600"
    with rollbook(*blind(*place, "--rank", "0"), etcd=cluster.endpoints):
        for _ in range(2):
            await becomes(fleet, "waiting", lambda each: "1 of 2: rank 1 is missing" in each.reason)
            with rollbook(*follower, etcd=cluster.endpoints):
                await live_with(fleet, 1)


async def test_the_cache_reset_example(cluster, etcd, fleet):
    async with Vllm().listening() as awake, Vllm().listening() as asleep:
        asleep.asleep = True
        async with sidecar(etcd, awake.url), sidecar(etcd, asleep.url):
            await until(fleet, lambda s: sorted(map(state_of, s.verdicts())) == ["paused", "ready"])
            for status in (0, 1):
                awake.running = status  # vLLM refuses the reset while it has requests.
                example = "examples/reset_cache.py", "llama", "/reset_prefix_cache"
                result = await finish(
                    Process(sys.executable, *example, env={"ETCD_ENDPOINTS": cluster.endpoints}), status
                )
                assert result.out.count(" reset\n") == 2 - status


async def test_a_long_prefill_and_a_failed_scrape_change_nothing(etcd, fleet):
    async with Vllm().listening() as engine, sidecar(etcd, engine.url, hang_timeout=2, advertise=engine.url + "/v1/"):
        assert (await becomes(fleet, "ready")).url == engine.url
        seen, engine.running = record(fleet), 1  # And no step finishes.
        await probed_again(engine, times=50)
        engine.get_metrics = lambda: 500
        await probed_again(engine)
        assert seen == []
