"""An outage is not an empty fleet."""

from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import anyio
import pytest

from rollbook.discovery import Membership, Unreachable, connect
from rollbook.discovery._support.tasks import background
from rollbook.discovery.etcd import scan
from rollbook.watchers import watch
from rollbook.watchers.sources import reflector
from tests.rig.cluster import Cluster, connection_to
from tests.rig.ports import free_port
from tests.rig.records import (
    assert_converged,
    card,
    gone,
    instance,
    name,
    record,
    registered,
    worker,
    workers,
    write,
)
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with, until
from tests.rig.wire import Wire


@asynccontextmanager
async def fleet_of(addresses, **options):
    """A worker for each address, on a connection of its own."""
    async with AsyncExitStack() as stack:
        connections = [await stack.enter_async_context(connect(address)) for address in addresses]
        yield [await stack.enter_async_context(registered(each, n, **options)) for n, each in enumerate(connections)]


@pytest.mark.slow
async def test_etcd_down_for_many_ttls_removes_nobody(cluster, etcd):
    async with fleet_of([cluster.endpoints] * 3, ttl=3), watch(etcd) as fleet:
        seen, leases = record(fleet), sorted(cluster.leases())
        cluster.kill()
        await until(fleet, lambda s: s.status == "stale")
        await anyio.sleep(9)  # The outage's length is under test.
        cluster.start()
        await live_with(fleet, 3)
        await anyio.sleep(4)  # A lease that was not renewed would end now.
        assert {len(snapshot.workers) for snapshot in seen} == {3} and sorted(cluster.leases()) == leases


@pytest.mark.parametrize("fault", ["wipe", "restore"])
async def test_after_a_wipe_or_a_restore_all_return_and_no_view_lacked_anyone(cluster, etcd, fault):
    async with fleet_of([cluster.endpoints] * 2) as (first, _), watch(etcd) as fleet:
        cluster.back_up()
        with Wire(cluster.endpoints) as wire:
            async with connect(wire.address) as slow, registered(slow, 7) as late:
                await first.set_taints({"since the backup"})
                await until(fleet, lambda s: len(s.workers) == 3 and s.workers[first.name].taints)
                seen = record(fleet)
                wire.cut()
                getattr(cluster, fault)()
                cluster.start()
                await until(fleet, lambda s: s.status == "live" and s.workers[late.name].unconfirmed)
                wire.mend()
                await live_with(fleet, 3)
                await until(fleet, lambda s: s.workers[first.name].taints == {"since the backup"})
                await assert_converged(etcd, fleet)
                assert {len(snapshot.workers) for snapshot in seen} == {3}


async def test_a_wipe_is_noticed_though_the_new_history_is_longer_and_most_are_back(cluster, etcd):
    await write(etcd, workers([1, 2, 3]))
    with Wire(cluster.endpoints) as wire:
        async with connect(wire.address) as theirs, watch(theirs) as fleet:
            wire.cut()
            cluster.wipe()
            cluster.start()
            for records in (worker(8), worker(1, taints=["new"]), worker(2), worker(9)):
                await write(etcd, records)
            wire.mend()
            snapshot = await until(fleet, lambda s: len(s.workers) == 5)
            assert snapshot.workers[name(1)].taints == {"new"}
            assert [w.name for w in snapshot.workers.values() if w.unconfirmed] == [name(3)]


async def test_a_group_stays_whole_while_its_members_return_one_by_one(cluster, etcd):
    with Wire(cluster.endpoints) as wire:
        async with connect(wire.address) as slow, registered(slow, 1, group=Membership("g", 1, 2, headless=True)):
            async with registered(etcd, 0, group=Membership("g", 0, 2)), watch(etcd) as fleet:
                seen = record(fleet)
                wire.cut()
                cluster.wipe()
                cluster.start()
                await eventually(lambda: len(cluster.keys()) == 3)
                await until(fleet, lambda s: s.status == "live" and any(each.unconfirmed for each in s.verdicts()))
                wire.mend()
                await live_with(fleet, 1)
                assert all(snapshot.workers for snapshot in seen)


async def test_a_watcher_cut_off_past_a_compaction_next_sees_the_truth(cluster, etcd):
    await write(etcd, workers([1, 2, 3]))
    with Wire(cluster.endpoints) as wire:
        async with connect(wire.address) as theirs, watch(theirs) as fleet:
            seen = record(fleet)
            wire.cut()
            await write(etcd, workers([4, 5]))
            await write(etcd, gone(worker(1)))
            cluster.compact()
            wire.mend()
            await assert_converged(etcd, fleet)
            assert [(s.status, len(s.workers)) for s in seen] == [("stale", 3), ("live", 4)]


async def test_a_frozen_link_reads_as_stale_and_an_idle_one_never(cluster):
    with Wire(cluster.endpoints) as wire:
        async with connect(wire.address, timing=QUICK) as etcd, watch(etcd) as fleet:
            seen, entered = record(fleet), fleet.confirmed_at
            await eventually(lambda: fleet.confirmed_at > entered + QUICK.longest_lag)
            assert seen == []
            wire.freeze()
            assert "did not answer" in (await until(fleet, lambda s: s.status == "stale")).error
            wire.mend()
            await live_with(fleet, 0)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["leader", "follower"])
@pytest.mark.parametrize("fault", ["kill", "freeze", "isolate"])
async def test_one_of_three_members_fails_and_no_lease_is_lost(version, fault, victim):
    with Cluster(version, size=3, partitionable=True) as cluster:
        leader = cluster.leader()
        failing = leader if victim == "leader" else next(each for each in cluster.members if each is not leader)
        async with AsyncExitStack() as stack:
            etcd = await connection_to(stack, cluster, failing)
            me = await stack.enter_async_context(registered(etcd))
            fleet = await stack.enter_async_context(watch(await connection_to(stack, cluster, failing)))
            healthy = next(each for each in cluster.members if each is not failing)
            seen, leases = record(fleet), cluster.leases()
            getattr(failing, fault)()
            async with connect(healthy.address) as writer:
                await write(writer, worker(9, "other.llama.generate"))
            await live_with(fleet, 2)
            await anyio.sleep(13)  # Past the TTL, counted from an election.
            cluster.members.remove(failing)
            stack.callback(cluster.members.append, failing)
            assert all(me.name in snapshot.workers for snapshot in seen) and cluster.leases() == leases


async def test_a_start_before_etcd_waits_says_for_what_and_works(cluster, caplog):
    cluster.kill()
    with pytest.raises(Unreachable, match=f"{cluster.endpoints} refused the connection .gave up after 0.3 s"):
        async with connect(cluster.endpoints, timeout=0.3):
            pass
    caplog.clear()

    async def start_etcd():
        await eventually(lambda: f"waiting for etcd: etcd at {cluster.endpoints}" in caplog.text)
        cluster.start()

    async with background() as tasks:
        tasks.start_soon(start_etcd)
        async with connect(cluster.endpoints) as etcd, registered(etcd):
            assert len(cluster.keys()) == 3


async def test_dead_and_silent_endpoints_are_passed_over(cluster):
    with Wire(cluster.endpoints) as silent:
        silent.freeze()
        for _ in range(6):
            async with connect(f"127.0.0.1:{free_port()},{silent.address},{cluster.endpoints}", timeout=20) as etcd:
                assert (await etcd.link()).address == cluster.endpoints


@pytest.mark.slow
async def test_a_backlog_cut_again_while_catching_up_converges(cluster, etcd):
    await write(etcd, workers(range(1, 101)))
    with Wire(cluster.endpoints) as wire:
        async with connect(wire.address) as theirs, watch(theirs) as fleet:
            wire.freeze()
            for step in range(3000):
                await write(etcd, card(step % 100 + 1, taints=[str(step)]))
            first = fleet.current
            wire.mend()
            await until(fleet, lambda s: s.revision > first.revision)
            wire.cut()
            await write(etcd, gone(worker(1)))
            wire.mend()
            await assert_converged(etcd, fleet)


async def test_cards_above_4_mib_with_a_compaction_between_pages_converge(cluster, etcd, monkeypatch):
    await write(etcd, workers(range(1, 1201), fields={"user_data": "x" * 8000}))
    read_together, sabotaged = scan.read_together, []

    async def compact_before_a_second_page(link, requests, timeout):
        if requests[0].key.endswith(b"\0") and not sabotaged:
            sabotaged.append(requests)
            await write(etcd, gone(worker(5)))
            cluster.compact()
        return await read_together(link, requests, timeout)

    monkeypatch.setattr(scan, "read_together", compact_before_a_second_page)
    async with watch(etcd) as fleet:
        assert sabotaged and len(fleet.current.workers) == 1199
        await assert_converged(etcd, fleet)


@pytest.mark.parametrize("size", [2, 500], ids=["one page", "several"])
@pytest.mark.parametrize("is_written", [True, False])
async def test_a_write_between_the_list_and_the_start_of_the_watch_is_seen(etcd, monkeypatch, size, is_written):
    await write(etcd, workers(range(size)))
    read_together, follow, lists, listed = scan.read_together, reflector.follow, [], anyio.Event()

    async def count_lists(link, requests, timeout):
        reply = await read_together(link, requests, timeout)
        if not requests[0].key.endswith(b"\0"):
            lists.append(reply)
            listed.set()
        return reply

    async def follow_late(*arguments):
        await listed.wait()
        if is_written:
            await write(etcd, gone(worker(1)))
        await follow(*arguments)

    monkeypatch.setattr(scan, "read_together", count_lists)
    monkeypatch.setattr(reflector, "follow", follow_late)
    async with watch(etcd) as fleet:
        assert len(fleet.current.workers) == size - is_written
        assert len(lists) == 1 + is_written


async def test_lists_that_a_slow_network_breaks_take_smaller_pages(cluster, etcd):
    """A first page takes twice as long as a ping may."""
    await write(etcd, workers(range(128), fields={"user_data": "x" * 8000}))
    with Wire(cluster.endpoints) as wire:
        wire.throttle(400_000)
        async with connect(wire.address, timing=QUICK) as theirs, watch(theirs) as fleet:
            assert len(fleet.current.workers) == 128 and wire.accepted > 1


async def test_pages_grow_with_their_records(etcd, monkeypatch):
    await write(etcd, workers(range(0x100, 0x190)) | workers(range(0x200, 0x600), fields={"user_data": "x" * 60_000}))
    read_together, calls = scan.read_together, []
    monkeypatch.setattr(scan, "read_together", lambda *arguments: calls.append(1) or read_together(*arguments))
    async with watch(etcd):
        assert len(calls) < 40


@pytest.mark.parametrize("lost", [card(1, taints=["new"]), gone(worker(1)), worker(2)], ids=["put", "delete", "new"])
async def test_the_audit_repairs_a_lost_event(cluster, etcd, monkeypatch, caplog, lost):
    """No etcd loses an event on demand, so a stand-in drops one on its way in."""
    deliver = reflector.Reflector._deliver
    await write(etcd, worker(1))
    monkeypatch.setattr(
        reflector.Reflector, "_deliver", lambda self, events: events[0].kv.key in lost or deliver(self, events)
    )
    async with connect(cluster.endpoints, timing=replace(QUICK, audit_interval=0.1)) as theirs, watch(theirs) as fleet:
        seen = record(fleet)
        await write(etcd, lost)
        await assert_converged(etcd, fleet)
        assert caplog.text.count("has lost an event") == 1 and {s.status for s in seen} == {"live"}


async def test_records_in_any_order_and_a_rollout(etcd):
    async with watch(etcd) as fleet:
        lora = card(1, adapter="sql")
        for records in (lora, instance(2), card(1, max_num_seqs=8), card(2, max_num_seqs=16), instance(1), gone(lora)):
            revision = await write(etcd, records)
        snapshot = await until(fleet, lambda s: s.revision == revision)
        assert {(w.runtime_config.max_num_seqs, w.adapters) for w in snapshot.workers.values()} == {
            (8, frozenset()),
            (16, frozenset()),
        }
        await assert_converged(etcd, fleet)
