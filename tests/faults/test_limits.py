"""An etcd that is full, or that takes only small transactions."""

from contextlib import asynccontextmanager

import anyio
import pytest
from msgspec.structs import replace

from rollbook.discovery import Membership, ModelCard, Superseded, connect, register
from rollbook.discovery._support.tasks import background
from rollbook.discovery.errors import NoSpace
from rollbook.discovery.etcd import ops
from rollbook.discovery.etcd.ops import Span
from rollbook.watchers import cordon, watch
from tests.rig.cluster import Cluster
from tests.rig.records import CARD, ENDPOINT, joined, registered, stored
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with, until

LARGE = ModelCard(name="llama", user_data="x" * 100_000)


def names(count, first=0):
    return {f"lora-{number}" for number in range(first, first + count)}


@asynccontextmanager
async def etcd_with(version, *flags):
    with Cluster(version, flags=flags) as cluster:
        async with connect(cluster.endpoints, timing=QUICK) as etcd:
            yield cluster, etcd


async def history(etcd):
    """The routable worker's model and adapters at each revision that etcd has had, without repeats."""
    seen = [None]
    for revision in range(1, await (await etcd.link()).revision(b"x") + 1):
        now = next(((w.model, w.adapters) for w in joined(await stored(etcd, revision)).workers.values()), None)
        seen += [now] if now != seen[-1] else []
    return seen[1:]


@pytest.mark.parametrize("flags", [[], ["--max-txn-ops=64"]])
async def test_500_adapters_come_change_and_go_at_one_revision_each(version, flags):
    async with etcd_with(version, *flags) as (cluster, etcd), registered(etcd) as me:
        await me.update(adapters=names(500))
        await me.update(adapters=names(500, 250), card=replace(CARD, name="new"))
        await me.update(adapters=())
        assert cluster.revision() == 5 and len(cluster.keys()) == 3


@pytest.mark.parametrize(
    "flag, card, count",
    [
        ("--max-txn-ops=4", CARD, 12),
        ("--max-txn-ops=8", CARD, 40),
        ("--max-request-bytes=20000", CARD, 60),
        ("--max-txn-ops=128", LARGE, 36),
        pytest.param("--max-txn-ops=128", CARD, 10_000, marks=pytest.mark.slow),
    ],
    ids=["4 ops", "8 ops", "20 kB", "large cards", "10,000"],
)
async def test_a_change_too_large_for_one_transaction_is_seen_whole(version, flag, card, count):
    first, second = names(count), names(count, count // 2)
    async with etcd_with(version, flag) as (cluster, etcd):
        async with registered(etcd, card=card, adapters=first) as me:
            assert await me.update(adapters=second, card=replace(card, name="new"))
            whole = await stored(etcd)
            cluster.ctl("lease", "revoke", *cluster.leases())

            async def returned():
                return await stored(etcd) == whole

            await eventually(returned)
            assert await me.update(adapters=()) and len(cluster.keys()) == 3
        expected = [("llama", first), ("new", second), None, ("new", second), ("new", set()), None]
        assert await history(etcd) == expected


async def test_a_change_in_several_transactions_wakes_a_reader_once(version):
    async with etcd_with(version, "--max-txn-ops=8") as (_, etcd), registered(etcd, adapters=names(40)) as me:
        async with watch(etcd) as fleet:
            seen = []

            def note(snapshot):
                seen.append(snapshot.workers[me.name])
                return seen[-1].labels

            async with background() as tasks:
                tasks.start_soon(until, fleet, note)
                await me.update(adapters=names(40, 20))
                await me.update(labels={"done": "yes"})
                await eventually(lambda: seen[-1].labels)
            assert len(seen) <= 3 and all(each.adapters in (names(40), names(40, 20)) for each in seen)


async def test_a_successor_with_many_adapters_is_never_seen_with_some(version):
    async with etcd_with(version, "--max-txn-ops=8") as (_, etcd):
        with pytest.raises(Superseded):
            async with registered(etcd, adapters=names(40)), background() as tasks:
                done = anyio.Event()

                async def succeed():
                    with anyio.CancelScope(shield=True):
                        async with registered(etcd, adapters=names(40, 20)):
                            done.set()

                tasks.start_soon(succeed)
                await anyio.sleep_forever()
        assert done.is_set()
        assert await history(etcd) == [("llama", names(40)), None, ("llama", names(40, 20)), None]


@pytest.mark.parametrize("most", [64, 4])
async def test_with_few_operations_allowed_a_failed_or_cordoned_worker_is_withdrawn(version, most):
    async with etcd_with(version, f"--max-txn-ops={most}") as (_, etcd), watch(etcd) as fleet:
        async with registered(etcd, 1, adapters=names(100)) as failed, registered(etcd, 2) as other:
            await live_with(fleet, 2)
            assert await failed.update(state="unhealthy", adapters=())
            await cordon(etcd, other.name, force=True)
            await live_with(fleet, 0)


async def fill(etcd):
    with pytest.raises(NoSpace):
        while True:
            await (await etcd.link()).txn([ops.put(b"filler", b"x" * 100_000)])


@pytest.mark.parametrize("before", ["nothing", "a reconnect", "a change"])
async def test_on_a_full_etcd_a_failed_engine_is_withdrawn_and_so_is_a_headless_ones_group(version, before):
    async with etcd_with(version, "--quota-backend-bytes=1000000") as (cluster, etcd), watch(etcd) as fleet:
        async with (
            registered(etcd, 1, adapters={"sql"}) as alone,
            registered(etcd, 2, group=Membership("g", 0, 2)) as head,
            register(etcd, ENDPOINT, None, group=Membership("g", 1, 2, headless=True)) as headless,
        ):
            await live_with(fleet, 2)
            await fill(etcd)
            if before == "a reconnect":
                await (await etcd.link()).close()
            elif before == "a change":
                await (await etcd.link()).delete(Span(max(key for key in await stored(etcd) if b"sql" in key)))
                await alone.wait_for(lambda me: me.error)
            await alone.update(state="unhealthy")
            await until(fleet, lambda s: s.status == "live" and list(s.workers) == [head.name])
            await headless.update(state="unhealthy")
            await live_with(fleet, 0)
            await headless.resume()
            cluster.free_space("filler")
            await live_with(fleet, 1)
            await alone.wait_for(lambda me: me.status == "registered")
