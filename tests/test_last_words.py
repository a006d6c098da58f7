"""What a crashed engine's sidecar leaves behind."""

import json
import re

import pytest

from rollbook.discovery._support.latest import Latest
from rollbook.discovery.registrar import crash_memory
from rollbook.discovery.sidecar import run_sidecar
from rollbook.discovery.sidecar.config import worker_spec
from rollbook.watchers import cordon, watch
from rollbook.watchers.control.target import list_scope
from rollbook.watchers.fleet.lookup import find
from tests.rig.ports import free_port
from tests.rig.records import ENDPOINT, registered, stored
from tests.rig.roles import as_user, with_passwords
from tests.rig.sidecars import sidecar
from tests.rig.standins import Vllm
from tests.rig.waiting import becomes, until


async def launched(etcd, script, port=8000):
    fields = {"url": f"http://worker-1:{port}", "model": "llama", "probe": "none", "endpoint": ENDPOINT}
    return await run_sidecar(etcd, [worker_spec(fields | {"command": ["sh", "-c", script, "hunter2"]})], Latest(0))


async def test_a_crash_loop_leaves_one_record_on_one_lease(cluster, etcd):
    assert await launched(etcd, "exit 0") == 0 and not await stored(etcd)
    for _ in range(3):
        assert await launched(etcd, "kill -9 $$") == 137
    ((record,), (lease,)) = (await stored(etcd)).values(), cluster.leases()
    assert b"hunter2" not in record and b"kill -9" not in record and json.loads(record)["state"] == "gone"
    assert 3500 < int(re.search(r"remaining\((\d+)", cluster.ctl("lease", "timetolive", lease))[1]) <= 3600
    left = find(await list_scope(etcd, "prod"), "worker-1:8000")
    assert (left.last_words.model, left.lifecycle) == ("llama", None)
    assert left.reason == "its engine crashed with exit status 137 (SIGKILL), 3 times in a row"


async def test_a_probed_engine_that_ends_unasked_with_status_0_leaves_them_too(etcd):
    fields = {"url": f"http://127.0.0.1:{free_port()}", "model": "llama", "command": ["true"]}
    assert await run_sidecar(etcd, [worker_spec(fields)], Latest(0)) == 0
    (left,) = (await list_scope(etcd, "")).verdicts()
    assert left.reason == "its engine ended unasked, with exit status 0"
    await cordon(etcd, left.name, force=True)
    await run_sidecar(etcd, [worker_spec(fields)], Latest(0))
    assert (await list_scope(etcd, "")).get(left.name).last_words == left.last_words


@pytest.mark.parametrize("is_cordoned", [False, True])
async def test_a_watched_engine_leaves_them_unless_it_was_out_of_service(etcd, is_cordoned):
    engine = Vllm()
    async with watch(etcd) as fleet:
        async with sidecar(etcd, engine.url, endpoint=ENDPOINT):
            async with engine.listening():
                me = await becomes(fleet, "ready")
                if is_cordoned:
                    await cordon(etcd, me.name, force=True)
                    await becomes(fleet, "cordoned", lambda each: each.lifecycle.in_flight == 0)
            await becomes(fleet, "gone")
        left = await becomes(fleet, "gone", lambda each: each.lifecycle is None)
    assert (left.last_words and left.reason) == (
        None if is_cordoned else "its engine ended undrained, with an unknown exit status"
    )


async def test_one_that_changes_its_port_leaves_a_few(cluster, etcd, monkeypatch):
    monkeypatch.setattr(crash_memory, "_MOST_ON_A_HOST", 2)
    for port in range(8000, 8004):
        await launched(etcd, "exit 3", port)
    urls = sorted(each.last_words.url[-4:] for each in (await list_scope(etcd, "prod")).verdicts())
    assert urls == ["8002", "8003"] and len(cluster.leases()) == 2


async def test_a_worker_that_recovers_keeps_them_until_they_expire_or_it_stops(cluster, etcd, monkeypatch):
    async with watch(etcd) as fleet:
        await launched(etcd, "exit 3")
        async with registered(etcd):
            assert (await becomes(fleet, "ready")).lifecycle.last_words.exit_status == 3
        assert not await stored(etcd) and not cluster.leases()
        await launched(etcd, "exit 3")
        monkeypatch.setattr(crash_memory, "LASTS", 0.1)
        async with registered(etcd):
            await becomes(fleet, "ready", lambda each: each.lifecycle.last_words is None)


async def test_a_cordon_outlasts_a_crash_and_is_not_kept_alive_by_it(etcd):
    async with registered(etcd) as me:
        await cordon(etcd, me.name, force=True)
    await launched(etcd, "exit 3")
    await cordon(etcd, me.name, force=True, hold="other")
    left = (await list_scope(etcd, "prod")).get(me.name)
    assert left.last_words and left.mark.cordoned and left.mark.gone_since and not left.mark.lease


@pytest.mark.slow
async def test_they_expire_by_themselves_and_need_only_a_workers_role(version, monkeypatch):
    monkeypatch.setattr(crash_memory, "LASTS", 3)
    with with_passwords(version) as cluster:
        async with as_user(cluster, "worker") as own, as_user(cluster, "frontend") as reader, watch(reader) as fleet:
            await launched(own, "exit 3")
            await launched(own, "exit 4")
            await becomes(fleet, "gone", lambda each: each.last_words and each.last_words.crashes == 2)
            await until(fleet, lambda now: not now.excluded)
