"""A group of 4,096"""

import asyncio
import gc
import statistics
import time
from contextlib import suppress

from rollbook.discovery._support.tasks import gather
from rollbook.watchers import Selector, connect_relay, watch
from rollbook.watchers.routing import NoMatch, pool
from tests.rig import records
from tests.rig.processes import rollbook
from tests.rig.records import write
from tests.rig.waiting import eventually, live_with

from .fleets import ENDPOINT, FIRST_ID, fleet, stocked, worker
from .report import at_most, show

SIZE = 4096


def place(rank, state="ready"):
    return records.lifecycle(FIRST_ID + rank, ENDPOINT, state, group={"name": "g", "rank": rank, "size": SIZE})


def member(rank):
    return worker(rank) | place(rank)


async def run():
    for title, where in (("", Selector()), (", with a selector", Selector(model="llama"))):
        lag = statistics.median([await forming(where) for _ in range(3)])
        show(f"It forms: the lag of a relay's client{title}", lag, "ms", at_most(1000))
    await pausing()


async def forming(where):
    """Each member comes in a transaction of its own, from 16 writers."""
    async with stocked({}) as (cluster, etcd):
        with rollbook("serve", "--grpc", "127.0.0.1:0", etcd=cluster.endpoints) as server:
            address = (await server.says("gRPC on")).partition(",")[0]
            async with connect_relay(address) as relay, watch(relay, None, where) as watched:
                members = iter([member(rank) for rank in range(SIZE)])

                async def writer():
                    for each in members:
                        await write(etcd, each)

                await gather([writer] * 16)
                written = time.perf_counter()
                await watched.wait_for(lambda snapshot: len(snapshot.workers) == SIZE, 120)
                return (time.perf_counter() - written) * 1e3


async def pausing():
    async def factory(target):
        return target.url

    async def longest_hold(change, clients):
        gc.collect()
        writing, longest = asyncio.ensure_future(write(etcd, change)), 0
        while len(watched.current.workers) != clients or len(workers.clients) != clients:
            for _ in range(200):
                started, seen = time.perf_counter(), watched.current
                await asyncio.sleep(0)
                longest = max(longest, time.perf_counter() - started)
                started = time.perf_counter()
                if watched.current is not seen:  # A request that comes before the pool has caught up pays for it all.
                    with suppress(NoMatch):
                        workers.pick(Selector(model="llama"))
                longest = max(longest, time.perf_counter() - started)
        await writing
        return longest * 1e3

    async with stocked(fleet(SIZE, member)) as (_, etcd), watch(etcd) as watched, pool(watched, factory) as workers:
        await live_with(watched, SIZE)
        await eventually(lambda: len(workers.clients) == SIZE)
        pauses, resumes = [], []
        for _ in range(5):
            workers.pick(key="a session")
            pauses.append(await longest_hold(place(7, "paused"), 0))
            resumes.append(await longest_hold(place(7), SIZE))
    show("One member pauses: the longest hold of a pool's loop", statistics.median(pauses), "ms", at_most(50))
    show("It resumes: the same", statistics.median(resumes), "ms", at_most(50))
