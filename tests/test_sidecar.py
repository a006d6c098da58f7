import json
import os
import socket
import sys

import aiohttp
import anyio
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from rollbook.discovery._support.open_files import raise_file_limit
from rollbook.discovery._support.rpc import grpc_server, serving_grpc
from rollbook.watchers import cordon, watch
from rollbook.watchers.fleet.entries import state_of
from tests.rig.ports import free_port
from tests.rig.processes import Process, finish, rollbook
from tests.rig.programs import BIN
from tests.rig.sidecars import sidecar
from tests.rig.standins import SGLang, StandIn, Vllm
from tests.rig.waiting import becomes, live_with, until


@pytest.fixture
async def fleet(etcd):
    async with watch(etcd) as watching:
        yield watching


@pytest.mark.slow
async def test_any_openai_server_from_before_it_starts_until_after_it_dies(etcd, fleet):
    engine = StandIn()
    async with sidecar(etcd, engine.url, hang_timeout=2):
        await becomes(fleet, "starting", lambda each: "nothing listens" in each.reason)
        async with engine.listening():
            first = await becomes(fleet, "ready")
            engine.hung.set(True)
            assert "not answered /v1/models for" in (await becomes(fleet, "unhealthy")).reason
            engine.hung.set(False)
            assert (await becomes(fleet, "ready")).incarnation == first.incarnation
        await becomes(fleet, "gone")
        async with engine.listening():
            await becomes(fleet, "unhealthy", lambda each: "must stay well" in each.reason)
            assert (await becomes(fleet, "ready")).incarnation != first.incarnation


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


def blind(*more):
    return "register", "--url", "http://worker-1:8000", "--model", "m", "--probe", "none", *more


@pytest.mark.slow
async def test_the_id_survives_a_restart_and_the_older_sidecar_stops(cluster, fleet):
    with rollbook(*blind(), etcd=cluster.endpoints) as older:
        name = await older.says("registered")
        with rollbook(*blind("--weight", "2.5"), etcd=cluster.endpoints) as newer:
            assert await newer.says("registered") == name
            await becomes(fleet, "ready", lambda each: each.weight == 2.5)
            assert await older.exits() == 1 and "newer process" in older.err and len(cluster.keys()) == 3


@pytest.mark.slow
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


@pytest.mark.slow
async def test_a_cordoned_worker_still_starts_under_systemd(cluster, etcd, fleet):
    async with Vllm().listening() as engine:
        async with sidecar(etcd, engine.url):
            await becomes(fleet, "ready")
            await cordon(etcd, engine.url, force=True)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.bind(f"\0rollbook-{os.getpid()}")
            systemd.settimeout(30)
            env = {"NOTIFY_SOCKET": f"@rollbook-{os.getpid()}"}
            with rollbook("register", "--url", engine.url, etcd=cluster.endpoints, env=env), anyio.fail_after(30):
                while b"READY=1" not in await anyio.to_thread.run_sync(systemd.recv, 100):
                    pass
                await becomes(fleet, "cordoned")


@pytest.mark.slow
async def test_a_group_of_sidecars_assembles_breaks_and_heals(cluster, fleet):
    place = ["--group", "g", "--parallel", "tp=16,devices_per_node=8"]
    follower = "register", *place, "--rank", "1", "--headless", "--ttl", "2", "--", "sleep", "600"
    with rollbook(*blind(*place, "--rank", "0"), etcd=cluster.endpoints):
        for _ in range(2):
            await becomes(fleet, "waiting", lambda each: "1 of 2: rank 1 is missing" in each.reason)
            with rollbook(*follower, etcd=cluster.endpoints):
                await live_with(fleet, 1)


async def test_the_cache_reset_example(cluster, etcd, fleet):
    async with Vllm().listening() as awake, Vllm(dev_mode=True).listening() as asleep:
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


def crowd(tmp_path, url, count, command):
    workers = [{"url": url, "id": f"{number + 1:x}"} for number in range(count - 1)]
    workers.append({"url": "http://launched:1", "probe": "none", "model": "m", "command": command})
    (config := tmp_path / "workers.json").write_text(json.dumps({"probe_interval": 5, "workers": workers}))
    return config


def limited(soft, hard, *arguments, etcd):
    line = f'ulimit -S -n {soft}; ulimit -H -n {hard}; exec "$@"'
    return Process("sh", "-c", line, "-", BIN / "rollbook", *arguments, env={"ETCD_ENDPOINTS": etcd})


@pytest.mark.slow
async def test_a_thousand_workers_under_the_usual_limit_of_open_files(cluster, fleet, tmp_path):
    raise_file_limit()
    async with StandIn().listening() as engine:
        config = crowd(tmp_path, engine.url, 1000, ["sh", "-c", "echo limit $(ulimit -n); exec sleep 600"])
        refusal = await finish(limited(1024, 1024, "register", "--config", config, etcd=cluster.endpoints), 2)
        assert "the limit is 1,024" in refusal.err and cluster.keys() == []
        with limited(1024, 4096, "register", "--config", config, etcd=cluster.endpoints) as process:
            await fleet.wait_for(lambda now: len(now.workers) == 1000, 120)
            assert await process.says("limit") == "1024" and "open files" not in process.err
