"""The sidecar beside real processes: launching them, stopping them, and doing them no harm."""

import json
import os
import signal
import sys
from contextlib import ExitStack

import pytest

from rollbook.discovery import InvalidInput
from rollbook.discovery._support.latest import Latest
from rollbook.discovery.sidecar import run_sidecar
from rollbook.discovery.sidecar.child import environment, launch
from rollbook.discovery.sidecar.config import worker_spec
from rollbook.discovery.sidecar.preflight import claim_port
from tests.rig.ports import free_port
from tests.rig.processes import Process, children, is_alive, rollbook, run
from tests.rig.programs import BIN
from tests.rig.records import record
from tests.rig.sidecars import sidecar
from tests.rig.traffic import traffic
from tests.rig.waiting import becomes, eventually, live_with


@pytest.fixture
async def clients(cluster):
    async with traffic(cluster.endpoints) as opened:
        yield opened


def slow_engine(*ways):
    port = free_port()
    return f"http://127.0.0.1:{port}", [sys.executable, "-S", "tests/programs/slow_engine.py", str(port), *ways]


def blind(*more):
    return "register", "--url", "http://worker-1:8000", "--model", "m", "--probe", "none", *more


@pytest.mark.parametrize("server", ["http.server", pytest.param("gunicorn", marks=pytest.mark.interop)])
@pytest.mark.parametrize("probe", ["engine", "tcp"])
async def test_a_server_of_one_connection_serves_on_and_its_death_needs_no_probe(etcd, clients, server, probe):
    url, command = slow_engine()
    if server == "gunicorn":
        command = [BIN / "gunicorn", "--no-control-socket", "-b", url[7:], "tests.programs.slow_engine:app"]
    with Process(*command) as engine:
        async with sidecar(etcd, url, model="m", probe=probe, probe_interval=3600):
            for _ in range(3):
                assert await (await clients.send({"until": "/"})).result() == "whole"
            engine.kill()
            await becomes(clients.fleet, "gone", lambda each: not each.lifecycle.finishing)


@pytest.mark.parametrize("seen", [True, False], ids=["on this host", "on another"])
async def test_an_engine_that_closes_its_port_finishes_its_requests(etcd, clients, tmp_path, monkeypatch, seen):
    async def is_this_host(_):
        return seen

    monkeypatch.setattr("rollbook.discovery.sidecar.local_engine.is_this_host", is_this_host)
    url, command = slow_engine("threads", "graceful")
    with Process(*command) as engine:
        async with sidecar(etcd, url, drain_timeout=1):
            request = await clients.send({"until": str(gate := tmp_path / "gate")})
            engine.signal(signal.SIGTERM)
            await becomes(clients.fleet, "gone", lambda each: each.lifecycle.finishing)
            gate.touch()
            assert await request.result() == "whole"
            await becomes(clients.fleet, "gone", lambda each: not each.lifecycle.finishing)


async def test_on_sigterm_it_withdraws_waits_stops_the_engine_and_revokes(cluster, clients, tmp_path):
    """The engine counts nothing, and would die at once."""
    url, command = slow_engine("threads")
    with rollbook("register", "--url", url, "--", *command, etcd=cluster.endpoints) as process:
        request = await clients.send({"until": str(gate := tmp_path / "gate")})
        engine = children(process.pid)[0]
        process.signal(signal.SIGTERM)
        await becomes(clients.fleet, "draining")
        await process.says("gets up to 30 s for pool")
        gate.touch()
        assert (await request.result(), await process.exits()) == ("whole", 0)
        assert not is_alive(engine) and cluster.keys() == cluster.leases() == [] and "out of time" not in process.err


@pytest.mark.slow
async def test_a_superseded_sidecar_drains_its_engine_before_it_stops_it(cluster, etcd, clients, tmp_path):
    url, command = slow_engine("threads")
    with rollbook("register", "--url", url, "--", *command, etcd=cluster.endpoints) as older:
        await becomes(clients.fleet, "ready")
        answer = await clients.session.post(f"{url}/v1/completions", json={"until": str(gate := tmp_path / "gate")})
        async with sidecar(etcd, url):
            await older.says("for its requests")
            gate.touch()
            assert b"length" in await answer.read()
            assert await older.exits() == 1 and "newer process" in older.err


@pytest.mark.slow
async def test_it_meets_its_deadlines_with_etcd_frozen_and_an_engine_that_will_not_stop(cluster, clients):
    command = "--", "sh", "-c", "trap '' TERM; echo pid $$; sleep 600"
    with rollbook(*blind("--drain-timeout", "1", "--stop-timeout", "1", *command), etcd=cluster.endpoints) as process:
        child = int(await process.says("pid"))
        await becomes(clients.fleet, "ready")
        cluster.members[0].freeze()
        process.signal(signal.SIGTERM)
        assert await process.exits(timeout=20) == 128 + signal.SIGKILL and not is_alive(child)
        assert "ran out of time" in process.err


@pytest.mark.parametrize("passes_it_on", [True, False], ids=["an engine with workers", "a shell around an engine"])
async def test_sigterm_reaches_the_leader_before_the_rest_of_its_group(tmp_path, passes_it_on):
    worker = f"trap 'echo worker >> {tmp_path}/order; exit' TERM; touch {tmp_path}/up; while :; do sleep 0.02; done"
    trap = f"trap 'sleep 0.1; echo leader >> {tmp_path}/order; exit' TERM;" if passes_it_on else ""
    spec = worker_spec({"url": "http://a:1", "command": ["sh", "-c", f"{trap} ({worker}) & wait"]})
    async with launch(spec):
        await eventually((tmp_path / "up").exists)
    assert (tmp_path / "order").read_text().split() == ["leader"] * passes_it_on + ["worker"]


@pytest.mark.slow
async def test_it_passes_on_a_childs_status_and_leaves_no_orphan(cluster):
    result = await run(*blind("--", "sh", "-c", "sleep 600 & echo $!; exit 7"), etcd=cluster.endpoints, status=7)
    await eventually(lambda: not is_alive(int(result.out)))
    assert "can't be run" in (await run(*blind("--", "/no/such/engine"), etcd=cluster.endpoints, status=2)).err
    (last_words,) = cluster.keys()
    assert last_words.startswith("v1/lifecycle/")
    with rollbook(*blind("--", "sh", "-c", "sleep 600 & echo pid $!; wait"), etcd=cluster.endpoints) as process:
        grandchild = int(await process.says("pid"))
        await process.says("is ready")
        process.kill()
        await eventually(lambda: not is_alive(grandchild))


def test_a_loading_engines_port_is_taken_under_another_name_too():
    port = free_port()
    with ExitStack() as claims:
        claim_port(f"http://127.0.0.1:{port}", claims)
        with pytest.raises(InvalidInput, match="already launched"):
            claim_port(f"http://localhost:{port}", claims)


@pytest.mark.parametrize("holder", ["another server", "an engine that is loading"])
async def test_a_port_that_is_taken_is_refused_before_anything_is_done(etcd, clients, tmp_path, holder):
    url, command = slow_engine("threads")
    second = worker_spec({"url": url, "command": ["touch", str(tmp_path / "launched")]})
    with ExitStack() as stack:
        if holder == "another server":
            stack.enter_context(Process(*command))
        async with sidecar(etcd, url, command=[] if holder == "another server" else ["sleep", "600"]):
            state = "ready" if holder == "another server" else "starting"
            first = await becomes(clients.fleet, state)
            with pytest.raises(InvalidInput, match=url[7:]):
                await run_sidecar(etcd, [second], Latest(0))
            assert (await becomes(clients.fleet, state)).lifecycle.claimed == first.lifecycle.claimed
            assert not (tmp_path / "launched").exists()


@pytest.mark.slow
async def test_one_of_several_engines_is_launched_again_while_the_others_serve(cluster, clients, tmp_path):
    workers = [dict(zip(("url", "command"), slow_engine("threads"), strict=True)) for _ in range(4)]
    workers[0]["command"] = ["sh", "-c", 'echo pid $$ >&2; exec "$@"', "-", *workers[0]["command"]]
    (config := tmp_path / "workers.json").write_text(json.dumps({"workers": workers}))
    with rollbook("register", "--config", config, etcd=cluster.endpoints) as process:
        before, seen = await live_with(clients.fleet, 4), record(clients.fleet)
        os.kill(int(await process.says(f"[{workers[0]['url'][7:]}] pid")), signal.SIGKILL)
        await becomes(clients.fleet, "gone", lambda each: "status 137" in each.reason)
        after = await live_with(clients.fleet, 4)
        changed = [
            new.url for name, new in after.workers.items() if new.incarnation != before.workers[name].incarnation
        ]
        assert changed == [workers[0]["url"]] and min(len(each.workers) for each in seen) == 3
        assert sorted(set(process.out.splitlines())) == sorted(f"[{each['url'][7:]}] serving" for each in workers)
        process.signal(signal.SIGTERM)
        assert await process.exits() == 0


def test_a_launched_engine_gets_only_the_secrets_that_are_its_own_or_asked_for(monkeypatch):
    secrets = {"ETCD_AUTH_PASSWORD", "ETCD_AUTH_CLIENT_KEY_FILE", "ROLLBOOK_TOKEN", "ROLLBOOK_CONTROL_TOKEN_FILE"}
    secrets |= {"ROLLBOOK_TLS_KEY", "ROLLBOOK_ENGINE_API_KEY"}
    for name in (*secrets, "HF_TOKEN"):
        monkeypatch.setenv(name, "hunter2")

    def passed(**fields):
        return {
            name
            for name, value in environment(worker_spec({"url": "http://a:1"} | fields)).items()
            if value == "hunter2"
        }

    assert passed() == {"HF_TOKEN", "ROLLBOOK_ENGINE_API_KEY"}
    assert passed(api_key_env="OTHER", pass_env=["ETCD_AUTH_PASSWORD"]) == {"HF_TOKEN", "ETCD_AUTH_PASSWORD"}


@pytest.mark.slow
async def test_a_launched_engine_that_closes_its_port_and_never_exits_is_stopped(cluster, clients):
    url, command = slow_engine("threads", "graceful", "lingers")
    flags = "--url", url, "--hang-timeout", 3, "--stop-timeout", 0.1
    with rollbook("register", *flags, "--", *command, etcd=cluster.endpoints) as process:
        await live_with(clients.fleet, 1)
        os.kill(children(process.pid)[0], signal.SIGTERM)
        assert await process.exits() == 128 + signal.SIGKILL and "doesn't exit" in process.err
