"""One contract, for every real engine. An engine takes long to start, so its checks share one, in this order."""

import json
import os
import signal
import time
from contextlib import suppress

import anyio
import pytest

from rollbook.discovery import UnknownWorker
from rollbook.watchers import drain, restart, uncordon
from tests.rig.cluster import Cluster
from tests.rig.processes import children, frozen, is_alive, rollbook, run
from tests.rig.records import record
from tests.rig.traffic import traffic
from tests.rig.waiting import becomes, eventually

from .installs import VERSIONS
from .servers import ADMIN_KEY, START_TIMEOUT, LlamaServer, SGLang, Vllm, adapter_request, descendant, server

pytestmark = [pytest.mark.engines, pytest.mark.timeout(400)]

HANG_TIMEOUT = 10
# For etcd and the watch to pass the news on, on a machine that runs two engines.
SLACK = 2


class Launched:
    """An engine under its sidecar. That has a second worker, so it launches the engine again when it ends."""

    def __init__(self, engine, cluster, folder):
        self.engine, self.endpoints = engine, cluster.endpoints
        worker = {"url": engine.url, "command": engine.command, "hang_timeout": HANG_TIMEOUT, "probe_interval": 0.5}
        worker |= {"drain_timeout": 120, "stop_timeout": 60}
        other = {"url": "http://other:1", "endpoint": "other.a.b", "model": "m", "probe": "none"}
        (config := folder / "workers.json").write_text(json.dumps({"workers": [worker, other]}))
        self.sidecar = rollbook("register", "--config", config, etcd=cluster.endpoints, env=engine.env)

    def has_failed(self):
        return self.sidecar.popen.poll() is not None or self.sidecar.err.count("the engine exited") > 1

    def pid(self, title=None):
        leader = children(self.sidecar.pid)[0]
        return descendant(leader, title) if title else leader


def _setups():
    for version in (*VERSIONS, "llama-server"):
        for name in "defaults", "full":
            label = f"{version}-{name}"
            yield pytest.param((version, name == "full"), id=label, marks=pytest.mark.xdist_group(label))


@pytest.fixture(scope="module", params=list(_setups()))
def launched(request, tmp_path_factory):
    with Cluster() as cluster:
        running = Launched(server(*request.param), cluster, tmp_path_factory.mktemp("config"))
        with running.sidecar:
            yield running


@pytest.fixture
def engine(launched):
    return launched.engine


@pytest.fixture
async def clients(launched):
    said = len(launched.sidecar.out), len(launched.sidecar.err)
    async with traffic(launched.endpoints) as opened:
        await eventually(lambda: opened.fleet.current.workers or launched.has_failed(), START_TIMEOUT)
        assert opened.fleet.current.workers, launched.sidecar.err[-8000:]
        yield opened
        with suppress(UnknownWorker):
            await uncordon(opened.etcd, launched.engine.url)
    print(launched.sidecar.out[said[0] :][-4000:], launched.sidecar.err[said[1] :][-8000:], sep="\n")


def only_for(condition):
    if not condition:
        pytest.skip("this engine has no such thing on these flags")


async def test_the_card_is_true_and_the_first_request_is_served(launched, engine, clients):
    worker = await becomes(clients.fleet, "ready")
    assert " is paused" not in launched.sidecar.err and " is unhealthy" not in launched.sidecar.err
    config = worker.runtime_config
    assert (worker.model, worker.card.model_type, worker.adapters) == (engine.model, "Chat | Completions", frozenset())
    if isinstance(engine, LlamaServer):
        assert (config.context_length, config.max_num_seqs) == (16384, 4)
    else:
        assert config.context_length == 2048
        assert config.total_kv_blocks * worker.card.kv_cache_block_size in range(8192, 12000)
    assert worker.lifecycle.counts_requests
    seen = record(clients.fleet)
    assert await (await clients.send(engine.request(8))).result() == "whole"
    assert seen == []
    explained = (await run("explain", engine.url, etcd=launched.endpoints)).out
    assert ("--enable-metrics" in explained) == (isinstance(engine, SGLang) and not engine.full)


async def test_an_adapter_comes_and_goes(engine, clients):
    only_for(engine.full and not isinstance(engine, LlamaServer))
    request = await clients.send(engine.request(engine.tokens))
    await clients.post(engine.url + engine.load, adapter_request(), ADMIN_KEY)
    await becomes(clients.fleet, "ready", lambda worker: worker.adapters == {"sql"})
    assert await (await clients.send(engine.request(2, model="sql"))).result() == "whole"
    await clients.post(engine.url + engine.unload, {"lora_name": "sql"}, ADMIN_KEY)
    await becomes(clients.fleet, "ready", lambda worker: not worker.adapters)
    assert await request.result() == "whole"


async def test_a_pause_keeps_its_request(launched, engine, clients):
    only_for(engine.version == "sglang-0.5.23" or (engine.full and not isinstance(engine, LlamaServer)))
    request = await clients.send(engine.request(engine.tokens))
    await clients.post(engine.url + engine.pause[0], engine.pause[1], ADMIN_KEY)
    with anyio.fail_after(1 + SLACK):
        await becomes(clients.fleet, "paused")
    with rollbook("drain", engine.url, "--yes", etcd=launched.endpoints) as draining:
        await draining.says(" in flight")
        assert not request.ended.is_set()
        resume = "broadcast", "default", "POST", engine.resume, "--include-resting"
        await run(*resume, "--data", "{}", etcd=launched.endpoints, env={"ROLLBOOK_ENGINE_API_KEY": ADMIN_KEY})
        assert (await request.result(), await draining.exits()) == ("whole", 0)


async def test_vllm_sleeps_and_wakes(engine, clients):
    only_for(isinstance(engine, Vllm) and engine.full)
    for rest, wake in ("/pause", "/resume"), ("/sleep?level=0", "/resume"), ("/sleep?level=1", "/wake_up"):
        request = await clients.send(engine.request(engine.endless))
        await clients.post(engine.url + rest)
        with anyio.fail_after(1 + SLACK):
            await becomes(clients.fleet, "paused")
        assert await request.result() == "cut"  # By vLLM, as it was told to.
        await clients.post(engine.url + wake)
        await becomes(clients.fleet, "ready")
    assert await (await clients.send(engine.request(2))).result() == "whole"


async def test_vllm_tells_its_weight_version(engine, clients):
    only_for(isinstance(engine, Vllm) and engine.full)
    await clients.post(engine.url + "/update_weight_version", {"new_version": "7"})
    await becomes(clients.fleet, "ready", lambda worker: worker.weight_version == "7")


async def test_a_worker_returns_from_an_update_with_its_new_weight_version(engine, clients):
    only_for(isinstance(engine, Vllm) and engine.full)
    for version in "abc":
        post = f"""curl -fsS -H content-type:application/json -d '{{"new_version": "{version}"}}'"""
        command = f'{post} "$ROLLBOOK_WORKER_URL/update_weight_version"'
        (name,) = clients.fleet.current.workers
        await restart(clients.etcd, name, command=command, restarts=False, force=True, timeout=60)
        assert (await clients.fleet.wait_for(lambda now: now.workers, 10)).workers[name].weight_version == version


async def test_llama_server_sleeps_under_probes_and_stays_routable(launched, engine, clients):
    only_for(isinstance(engine, LlamaServer) and engine.full)

    async def is_sleeping():
        async with clients.session.get(f"{engine.url}/props") as response:
            return (await response.json())["is_sleeping"]

    seen = record(clients.fleet)
    await eventually(is_sleeping)
    assert await (await clients.send(engine.request(8))).result() == "whole"
    await eventually(is_sleeping)
    assert seen == []
    await run("drain", engine.url, "--yes", etcd=launched.endpoints)
    assert await is_sleeping()


@pytest.mark.parametrize("phase", ["prefill", "decode"])
async def test_a_drain_waits_for_the_request(engine, clients, phase):
    if phase == "prefill":
        # The longest outlasts the hang timeout, and takes too long to send to every engine.
        length = 1900 if (engine.version, engine.full) == ("vllm-0.33.0", False) else engine.long_prompt
        request = await clients.send(engine.request(4, [100] * length), until="sent")
    else:
        request = await clients.send(engine.request(engine.tokens))
    (drained,) = await drain(clients.etcd, engine.url, force=True)
    with anyio.fail_after(0.5):  # For the last bytes to be read.
        assert (drained.phase, await request.result()) == ("idle", "whole")


@pytest.mark.parametrize("part", ["core", "detokenizer"])
async def test_a_frozen_part_is_unhealthy_in_time(launched, engine, clients, part):
    """It freezes while idle, when no gauge would show it."""
    only_for(part == "core" or isinstance(engine, SGLang))
    before = await becomes(clients.fleet, "ready")
    with frozen(launched.pid(engine.core if part == "core" else "sglang::detoken")):
        started = time.monotonic()
        request = await clients.send(engine.request(2), until="sent")
        await becomes(clients.fleet, "unhealthy")
        assert time.monotonic() - started < HANG_TIMEOUT + SLACK
        assert await request.result() == "cancelled"
    assert (await becomes(clients.fleet, "ready")).incarnation == before.incarnation


async def test_a_killed_core_is_withdrawn_and_launched_again(launched, engine, clients):
    before, leader = await becomes(clients.fleet, "ready"), launched.pid()
    request = await clients.send(engine.request(engine.endless))
    os.kill(launched.pid(engine.core), signal.SIGKILL)
    await clients.fleet.wait_for(lambda now: not now.workers, HANG_TIMEOUT + SLACK)
    assert await request.result() != "whole"
    await eventually(lambda: not is_alive(leader), START_TIMEOUT)
    await clients.fleet.wait_for(lambda now: now.workers, START_TIMEOUT)
    assert (await becomes(clients.fleet, "ready")).incarnation != before.incarnation


async def test_sigterm_lets_the_request_finish(launched, engine, clients):
    request, core = await clients.send(engine.request(engine.tokens)), launched.pid(engine.core)
    launched.sidecar.signal(signal.SIGTERM)
    assert (await request.result(), await launched.sidecar.exits(120)) == ("whole", 0)
    assert not is_alive(core) and "ran out of time" not in launched.sidecar.err
