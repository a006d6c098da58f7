"""Of two processes with one id or one rank, the newer wins, whatever their clocks say."""

import re
import time
from collections import ChainMap
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import anyio
import pytest

from rollbook.discovery import Membership, Superseded, connect
from rollbook.discovery._support.tasks import background
from rollbook.discovery.registrar import registration
from tests.rig.records import joined, lifecycle, registered, stored, write
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually
from tests.rig.wire import Wire

BRISK = replace(QUICK, reconnect_grace=0.5)


@contextmanager
def clock_behind():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registration, "time", SimpleNamespace(time=lambda: time.time() - 60))
        yield


@asynccontextmanager
async def process(cluster, label, number=1, **options):
    """A registrar with a link of its own, whose being superseded doesn't end the test."""

    async def run(task_status):
        try:
            async with connect(wire.address, timing=BRISK) as etcd:
                async with registered(etcd, number, labels={"is": label}, ttl=2, **options) as me:
                    task_status.started(me)
                    await anyio.sleep_forever()
        except Superseded:
            pass

    with Wire(cluster.endpoints) as wire:
        async with background() as tasks:
            yield await tasks.start(run), wire


async def cut(me, wire):
    wire.cut()
    await eventually(lambda: me.etcd.error)


async def holder(etcd):
    records = b"".join((await stored(etcd)).values())
    return [label for label in ("older", "newer") if label.encode() in records]


async def held_by(etcd, *labels):
    async def so():
        return await holder(etcd) == list(labels)

    await eventually(so)


async def crowd(etcd):
    """More lifecycles than fit one page, all of workers that have once lost a lease."""
    fields = {"state": "starting", "claim": {"lease": "1", "revision": 1}}
    for first in range(10, 310, 100):
        await write(etcd, ChainMap(*(lifecycle(each, **fields) for each in range(first, first + 100))))


def lose_leases(cluster):
    for lease in cluster.leases():
        cluster.ctl("lease", "revoke", lease)


def wipe(cluster):
    cluster.wipe()
    cluster.start()


@pytest.mark.parametrize("loss", [lambda _: None, lose_leases, wipe], ids=["nothing", "expiry", "wipe"])
async def test_the_older_returns_and_leaves_the_newers_keys_alone(cluster, etcd, loss):
    await write(etcd, {b"earlier": b"history"})
    async with process(cluster, "older", adapters={"old"}) as (older, wire), AsyncExitStack() as stack:
        await cut(older, wire)
        loss(cluster)
        with clock_behind():
            newer, _ = await stack.enter_async_context(process(cluster, "newer"))
        first, whole = cluster.revision(), await stored(etcd)
        wire.mend()
        await older.wait_for(lambda me: isinstance(me.error, Superseded))
        for revision in range(first, cluster.revision() + 1):
            then = await stored(etcd, revision)
            assert {key: re.sub(rb',"age":[\d.]+', b"", value.strip()) for key, value in then.items()} == whole
        assert await newer.set_taints({"alive"})


@pytest.mark.parametrize("met", [True, False], ids=["met", "never met"])
@pytest.mark.parametrize("first", ["older", "newer"])
async def test_after_a_wipe_the_newer_wins_whichever_is_back_first(cluster, etcd, met, first):
    async with process(cluster, "older") as (older, old_wire), AsyncExitStack() as stack:
        await cut(older, old_wire)
        if not met:
            lose_leases(cluster)
        with clock_behind():
            newer, new_wire = await stack.enter_async_context(process(cluster, "newer"))
        await cut(newer, new_wire)
        wipe(cluster)
        (old_wire if first == "older" else new_wire).mend()
        await held_by(etcd, first)
        old_wire.mend()
        new_wire.mend()
        await older.wait_for(lambda me: isinstance(me.error, Superseded))
        await held_by(etcd, "newer")
        assert await newer.set_taints({"alive"})


async def test_one_that_came_after_a_wipe_wins_though_it_has_lost_its_lease_too(cluster, etcd):
    for _ in range(20):
        await write(etcd, {b"earlier": b"history"})
    async with process(cluster, "older") as (older, wire):
        await cut(older, wire)
        wipe(cluster)
        async with process(cluster, "newer") as (newer, _):
            lose_leases(cluster)
            await held_by(etcd, "newer")
            wire.mend()
            await older.wait_for(lambda me: isinstance(me.error, Superseded))
            assert await newer.set_taints({"alive"})


async def test_a_member_that_came_after_a_wipe_keeps_its_rank_while_it_is_cut_off(cluster, etcd):
    async def older_is_back():
        return "older" in await holder(etcd)

    place = Membership("g", 0, 1)
    for _ in range(20):
        await write(etcd, {b"earlier": b"history"})
    async with process(cluster, "older", 1, group=place) as (older, old_wire):
        await cut(older, old_wire)
        wipe(cluster)
        async with process(cluster, "newer", 2, group=place) as (newer, new_wire):
            await cut(newer, new_wire)
            old_wire.mend()
            await eventually(older_is_back)
            new_wire.mend()
            await held_by(etcd, "older", "newer")
            assert list(joined(await stored(etcd)).workers) == [newer.name]


async def test_a_predecessor_that_a_restore_brings_back_does_not_stop_its_successor(cluster, etcd):
    async with registered(etcd, labels={"is": "older"}):
        cluster.back_up()
    with clock_behind():
        async with connect(cluster.endpoints, timing=BRISK) as own:
            async with registered(own, labels={"is": "newer"}) as newer:
                cluster.restore()
                cluster.start()
                await held_by(etcd, "newer")
                assert await newer.set_taints({"alive"})


async def test_a_registrar_of_the_first_release_is_ordered_by_claimed(etcd):
    await write(etcd, lifecycle(1, claimed=2**52))
    with pytest.raises(Superseded):
        async with registered(etcd, id="1") as me:
            assert me.lifecycle.claimed == 2**52 + 1
            await write(etcd, lifecycle(1, claimed=2**52 + 2))
            await anyio.sleep_forever()


@pytest.mark.parametrize("loss", [lambda _: None, lose_leases, wipe], ids=["nothing", "expiry", "wipe"])
async def test_of_two_members_with_one_rank_the_newer_counts(cluster, etcd, loss):
    place = Membership("g", 0, 1)
    await crowd(etcd)
    async with process(cluster, "older", 1, id="ffff1", group=place) as (older, wire), AsyncExitStack() as stack:
        await cut(older, wire)
        loss(cluster)
        await crowd(etcd)
        with clock_behind():
            newer, _ = await stack.enter_async_context(process(cluster, "newer", 2, id="ffff2", group=place))
        wire.mend()
        await held_by(etcd, "older", "newer")
        assert list(joined(await stored(etcd)).workers) == [newer.name]


@pytest.mark.parametrize("predecessor", ["dead", "alive"])
async def test_a_member_keeps_its_rank_from_a_predecessor_that_a_restore_brings_back(cluster, etcd, predecessor):
    async def newer_counts():
        now = joined(await stored(etcd))
        return list(now.workers) == [newer.name] and older.name in now.excluded

    place = Membership("g", 0, 1)
    await crowd(etcd)
    async with AsyncExitStack() as old_process:
        older = await old_process.enter_async_context(registered(etcd, 1, id="ffff1", group=place, ttl=60))
        cluster.back_up()
        if predecessor == "dead":
            await old_process.aclose()
        with clock_behind():
            async with process(cluster, "newer", 2, group=place) as (newer, _):
                cluster.restore()
                cluster.start()
                await eventually(newer_counts)
