"""Bursts, mass expiry, relists and slow readers"""

import asyncio
import gc
import statistics
import time
from functools import partial

from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import Unreachable
from rollbook.discovery.etcd import ops
from rollbook.watchers import watch
from tests.rig.records import Offline, write
from tests.rig.waiting import live_with, until

from .fleets import card, fleet, stocked, worker
from .report import at_least, at_most, microseconds, show
from .watchers import until_seen, watcher


async def run():
    through_the_join()
    await burst()
    await relist()
    await mass_expiry()


def through_the_join():
    for size in (100, 20_000):
        offline = Offline(fleet(size))
        events = [card(step * 7919 % size, taints=[f"step={step}"]) for step in range(30_000)]
        started = time.perf_counter()
        for event in events:
            offline.write(event)
        rate = len(events) / (time.perf_counter() - started)
        show(f"Events through the join, each published, {size:,} workers", rate, "a second", at_least(50_000))
        for skipped in (1, 100):
            older = offline.view.current
            for step in range(skipped):
                newer = offline.write(card(step, taints=[f"skipped={skipped}"]))
            show(
                f"`changes_since` over {skipped} changes, {size:,} workers",
                microseconds(partial(newer.changes_since, older), 200),
                "µs",
            )


async def burst():
    """64 writers at once. Two cores hold them, etcd and the watcher, so the floor lags too."""

    async def lag(kind):
        updates = iter([card(step % 2000, taints=[f"step={time.time()}"]) for step in range(20_000)])

        async def writer():
            for update in updates:
                await write(etcd, update)

        async with watcher(kind, cluster.endpoints, 2000) as watching:
            await watching.event("started")
            await watching.event("synced")
            armed, sent, seen = await until_seen(etcd, watching, lambda: gather([writer] * 64))
        return (seen["at"] - sent) * 1e3, 20_000 / (sent - armed["at"])

    async with stocked(fleet(2000)) as (cluster, etcd):
        rounds = [(*await lag("async"), *await lag("floor")) for _ in range(5)]
    ours, rate, floor, _ = map(statistics.median, zip(*rounds, strict=True))
    show(f"Lag at the end of a burst of {rate:,.0f} updates a second", ours, "ms", at_most(100), floor=floor)


async def relist():
    async with stocked(fleet(20_000)) as (_, etcd), watch(etcd) as watched:
        gc.collect()
        holds = []
        for _ in range(3):
            before, longest = watched.current, 0
            (await etcd.link()).fail(Unreachable("for the benchmark"))
            while watched.current is before or watched.current.status != "live":
                started = time.perf_counter()
                await asyncio.sleep(0)
                longest = max(longest, time.perf_counter() - started)
            del before
            holds.append(longest * 1e3)
        show("Longest hold of the event loop in a relist of 20,000", sorted(holds)[1], "ms", at_most(20))


async def mass_expiry():
    async with stocked({}) as (_, etcd), watch(etcd) as watched:
        link, numbers = await etcd.link(), iter(range(5000))

        async def register_and_die():
            for number in numbers:
                lease = await link.grant(8)
                await link.txn(ops.put(key, value, lease.id) for key, value in worker(number).items())

        await gather([register_and_die] * 32)
        await until(watched, lambda snapshot: len(snapshot.workers) == 5000)
        await until(watched, lambda snapshot: len(snapshot.workers) < 5000)
        started, cpu = time.monotonic(), time.process_time()
        await live_with(watched, 0)
        show("5,000 leases expire: from the first to the last", time.monotonic() - started, "s")
        show("5,000 leases expire: watcher CPU for each", (time.process_time() - cpu) / 5, "ms")
