"""A live worker comes back."""

import json
import signal
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from types import SimpleNamespace

import anyio
import pytest

from rollbook.discovery import InvalidInput, ModelCard, Superseded, UnknownWorker, connect, register
from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import NoSpace, TooLarge
from rollbook.discovery.etcd import ops
from rollbook.discovery.registrar import registration
from rollbook.watchers import sync, taint, watch
from tests.rig.cluster import Cluster
from tests.rig.processes import rollbook
from tests.rig.records import CARD, ENDPOINT, record, registered, stored, write
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with, until
from tests.rig.wire import Wire


async def test_a_revoked_lease_is_replaced_with_the_same_id_and_the_latest_taints(cluster, etcd):
    async with registered(etcd, taints={"old"}) as me:
        await me.set_taints({"new"})
        before, (lease,) = await stored(etcd), cluster.leases()
        cluster.ctl("lease", "revoke", lease)
        await eventually(lambda: len(cluster.keys()) == 3)
        assert await stored(etcd) == before and lease not in cluster.leases()


@pytest.mark.slow
async def test_a_process_paused_past_its_ttl_returns(cluster, etcd):
    flags = ["--url", "http://worker-1:8000", "--model", "m", "--probe", "none", "--ttl", "2", "--taint", "a"]
    async with watch(etcd) as fleet:
        with rollbook("register", *flags, etcd=cluster.endpoints) as sidecar:
            before = await until(fleet, lambda now: any(each.lifecycle.caveats for each in now.workers.values()))
            sidecar.signal(signal.SIGSTOP)
            await live_with(fleet, 0)
            sidecar.signal(signal.SIGCONT)
            assert (await live_with(fleet, 1)).workers == before.workers
            await sidecar.says("lost its lease")


@pytest.mark.parametrize("damage", [None, b"junk"])
async def test_a_deleted_or_overwritten_key_is_repaired(etcd, damage):
    async with registered(etcd, adapters={"sql"}):
        whole = await stored(etcd)

        async def repaired():
            return await stored(etcd) == whole

        for key in (*whole, max(whole) + b"-stray"):
            await write(etcd, {key: damage})
            await eventually(repaired)
    assert await stored(etcd) == {}  # So the repaired keys were under the lease again.


@pytest.mark.slow
@pytest.mark.parametrize("phase", [0, 1.6, 3.2])
async def test_a_link_frozen_for_four_seconds_removes_nobody(cluster, etcd, phase):
    with Wire(cluster.endpoints) as wire:
        async with connect(wire.address) as theirs, registered(theirs), watch(etcd) as fleet:
            seen, leases = record(fleet), cluster.leases()
            await anyio.sleep(phase)  # The fault's timing is under test.
            wire.freeze()
            await anyio.sleep(4)
            wire.mend()
            await anyio.sleep(7 - phase)  # Past the default TTL.
            assert all(snapshot.workers for snapshot in seen) and cluster.leases() == leases


async def test_a_lost_host_is_gone_when_its_lease_ends(cluster, etcd):
    with Wire(cluster.endpoints) as wire:
        async with (
            connect(wire.address, timing=replace(QUICK, sign_off_timeout=0.05)) as theirs,
            registered(theirs),
            registered(theirs, 2, ttl=2),
            watch(etcd) as fleet,
        ):
            ttls = [
                json.loads(cluster.ctl("lease", "timetolive", each, "-w", "json"))["granted-ttl"]
                for each in cluster.leases()
            ]
            assert sorted(ttls) == [2, 10]
            wire.freeze()
            await live_with(fleet, 1)


async def test_changes_made_while_etcd_is_away_are_stored_when_it_returns(cluster, etcd):
    async with registered(etcd) as me, watch(etcd) as fleet:
        cluster.kill()
        assert await me.set_taints({"later"}) is False
        assert me.status == "retrying" and cluster.endpoints in str(me.error)
        cluster.start()
        await until(fleet, lambda s: s.workers[me.name].taints == {"later"})
        await me.wait_for(lambda me: me.status == "registered" and me.error is None)


async def test_a_card_above_the_request_limit_is_refused_with_its_size(version, etcd):
    with pytest.raises(InvalidInput, match=r"takes 2,000,\d{3} bytes; the limit is 1,433,600"):
        async with registered(etcd, card=ModelCard(name="m", user_data="x" * 2_000_000)):
            pass
    async with registered(etcd, card=ModelCard(name="m", user_data="x" * 1_400_000), adapters={"a", "b"}):
        assert len(await stored(etcd)) == 5
    with Cluster(version, flags=["--max-request-bytes=50000"]) as strict:
        async with connect(strict.endpoints) as small, registered(small) as me:
            with pytest.raises(TooLarge, match=r"max-request-bytes: 10\d,\d{3} bytes"):
                await me.set_card(ModelCard(name="large", user_data="x" * 100_000))
            assert me.card.name == "llama"

            async def refused():
                with pytest.raises(TooLarge):
                    await me.set_card(ModelCard(name="large", user_data="x" * 100_000))

            await gather([refused, lambda: me.set_taints({"meanwhile"})])
            assert await me.withdraw() and (me.card.name, me.taints) == ("llama", {"meanwhile"})
            await me.wait_for(lambda me: me.status == "registered")


async def test_a_worker_with_500_adapters_works_and_returns(cluster, etcd):
    names = {f"lora-{number}" for number in range(500)}
    async with watch(etcd) as fleet:
        async with registered(etcd, adapters=names) as me:
            first = await until(fleet, lambda s: s.workers and s.workers[me.name].adapters == names)
            cluster.ctl("lease", "revoke", *cluster.leases())
            await until(
                fleet, lambda s: s.revision > first.revision and s.workers and s.workers[me.name].adapters == names
            )
        assert cluster.keys() == []


async def test_a_write_whose_reply_is_lost_registers_once(cluster):
    with Wire(cluster.endpoints) as wire:
        wire.lose_reply_to(b"card_json")
        async with connect(wire.address, timing=replace(QUICK, call_timeout=1)) as etcd, registered(etcd):
            assert wire.accepted > 1
            assert (cluster.revision(), len(cluster.keys()), len(cluster.leases())) == (2, 3, 1)


async def test_of_two_processes_with_one_id_the_newer_wins(cluster, etcd, monkeypatch):
    stopped = anyio.Event()

    async def older(task_status):
        with pytest.raises(Superseded, match="newer process"):
            async with connect(cluster.endpoints) as theirs, registered(theirs, adapters={"old"}):
                task_status.started()
                await anyio.sleep_forever()
        stopped.set()

    async with anyio.create_task_group() as tasks:
        await tasks.start(older)
        monkeypatch.setattr(
            registration, "time", SimpleNamespace(time=lambda: 1e9)
        )  # The newer one's clock is far behind.
        async with registered(etcd, taints={"new"}) as me:
            monkeypatch.undo()
            revision = cluster.revision()
            await stopped.wait()
            assert (cluster.revision(), len(cluster.keys()), me.status) == (revision, 3, "registered")


async def test_twenty_taint_edits_at_once_all_survive_and_a_gone_worker_gets_no_key(cluster, etcd):
    added = {f"t{number}" for number in range(20)}
    async with registered(etcd) as me, watch(etcd) as fleet:
        await gather([lambda: me.set_taints({"own"}), *(lambda t=t: taint(etcd, me.name, add={t}) for t in added)])
        await until(fleet, lambda s: s.workers[me.name].runtime_config.taints == added | {"own"})
        await taint(etcd, me.name, set=())
    with pytest.raises(UnknownWorker):
        await taint(etcd, me.name, add={"late"})
    assert cluster.keys() == []


@pytest.mark.slow
async def test_when_etcd_is_out_of_space_the_registered_stay_and_a_new_one_waits(version, caplog):
    with Cluster(version, flags=["--quota-backend-bytes=2000000"]) as cluster:
        async with connect(cluster.endpoints) as etcd, watch(etcd) as fleet, anyio.create_task_group() as tasks:
            for_dynamo = register(etcd, "dynamo.backend.generate", CARD, url="tcp://127.0.0.1:9/x", ttl=2)
            async with for_dynamo as first, registered(etcd, 2, ttl=2) as second:
                with pytest.raises(NoSpace):
                    while True:
                        await (await etcd.link()).txn([ops.put(b"filler", b"x" * 100_000)])

                async def third():
                    async with registered(etcd, 3):
                        await anyio.sleep_forever()

                tasks.start_soon(third)
                await eventually(lambda: "out of space" in caplog.text)
                assert await second.withdraw() is await first.set_card(ModelCard(name="new")) is False
                await anyio.sleep(3)  # Past the TTL.
                assert list(fleet.current.workers) == [first.name] and second.name in fleet.current.excluded
                cluster.free_space("filler")
                await eventually(lambda: cluster.ctl("alarm", "disarm") is not None and len(fleet.current.workers) == 2)
            tasks.cancel_scope.cancel()


@pytest.mark.slow
async def test_500_registrars_share_streams_and_all_return_after_a_wipe(cluster):
    async with AsyncExitStack() as stack:
        for first in range(0, 500, 10):
            etcd = await stack.enter_async_context(connect(cluster.endpoints))
            for number in range(first, first + 10):
                await stack.enter_async_context(registered(etcd, number))
        assert cluster.members[0].metric('grpc_server_started_total{grpc_method="LeaseKeepAlive".*}') == 50
        cluster.wipe()
        cluster.start()
        await eventually(lambda: len(cluster.keys("v1/instances/")) == 500, timeout=60)


async def test_retries_are_jittered(monkeypatch):
    pauses = []

    async def note(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(anyio, "sleep", note)
    backoff = Backoff()
    for _ in range(100):
        await backoff.pause()
    assert len(set(pauses)) == 100 and 0.5 <= min(pauses[10:]) < 0.7 and 0.8 < max(pauses) <= 1


@pytest.mark.slow
async def test_a_blocked_loop_spares_the_sync_registrar_and_the_async_one_returns(cluster, etcd, caplog):
    with (
        sync.connect(cluster.endpoints) as own,
        sync.register(own, ENDPOINT, CARD, url="http://a:1", ttl=2) as blocking,
    ):
        async with registered(etcd, ttl=2), watch(etcd) as fleet:
            time.sleep(6)  # Three TTLs.
            assert [key.rpartition("/")[2] for key in cluster.keys("v1/instances/")] == [blocking.id]
            await eventually(
                lambda: len(cluster.keys("v1/instances/")) == 2 and "event loop was blocked" in caplog.text
            )
            await live_with(fleet, 2)
