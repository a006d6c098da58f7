"""Recovery on default settings: the worst of three"""

import asyncio
import random
import signal
import time
from contextlib import AsyncExitStack, asynccontextmanager

from anyio import to_thread

from rollbook.discovery import connect
from rollbook.watchers import watch
from tests.rig.cluster import connection_to
from tests.rig.processes import rollbook
from tests.rig.records import key, registered, worker, write
from tests.rig.waiting import live_with, until
from tests.rig.wire import Wire

from .fleets import etcd_cluster
from .report import at_most, show


@asynccontextmanager
async def small_fleet(size=3):
    """Workers and a watcher, each on its own connection, at some point of their renewals."""
    with etcd_cluster() as cluster, Wire(cluster.endpoints) as wire:
        async with AsyncExitStack() as stack:
            for number in range(size):
                etcd = await stack.enter_async_context(connect(cluster.endpoints))
                await stack.enter_async_context(registered(etcd, number, id=number + 1))
            watched = await stack.enter_async_context(watch(await stack.enter_async_context(connect(wire.address))))
            await asyncio.sleep(random.uniform(0, 3.3))
            yield cluster, wire, watched


async def seconds(waiting):
    started = time.monotonic()
    await waiting
    return time.monotonic() - started


async def back_after(watched, blow):
    before, started = watched.current.revision, time.monotonic()
    await to_thread.run_sync(blow)
    await until(watched, lambda snapshot: snapshot.revision > before and len(snapshot.workers) == 3)
    return time.monotonic() - started


async def lease_revoked():
    async with small_fleet() as (cluster, _, watched):
        lease = cluster.leases()[0]
        return await back_after(watched, lambda: cluster.ctl("lease", "revoke", lease))


async def key_overwritten():
    async with small_fleet() as (cluster, _, watched):
        return await back_after(watched, lambda: cluster.ctl("put", key("mdc", 1), "junk"))


async def process_paused():
    async with small_fleet(0) as (cluster, _, watched):
        with rollbook(
            "register", "--url", "http://a:1", "--model", "m", "--probe", "none", etcd=cluster.endpoints
        ) as sidecar:
            await live_with(watched, 1)
            sidecar.signal(signal.SIGSTOP)
            await live_with(watched, 0)
            sidecar.signal(signal.SIGCONT)
            return await seconds(live_with(watched, 1))


def after_etcd_returns(fault, outage, size=3):
    async def scenario():
        async with small_fleet(size) as (cluster, _, watched):
            cluster.back_up()
            getattr(cluster, fault)()
            await asyncio.sleep(outage)
            await to_thread.run_sync(cluster.start)
            return await seconds(live_with(watched, size))

    return scenario


async def compacted_meanwhile():
    async with small_fleet() as (cluster, wire, watched), connect(cluster.endpoints) as etcd:
        wire.cut()
        await write(etcd, worker(9, "other.llama.generate"))
        cluster.compact()
        await asyncio.sleep(3)
        wire.mend()
        return await seconds(live_with(watched, 4))


async def link_frozen():
    async with small_fleet() as (_, wire, watched):
        wire.freeze()
        return await seconds(until(watched, lambda snapshot: snapshot.status == "stale"))


async def host_lost():
    async with small_fleet(0) as (cluster, _, watched):
        with Wire(cluster.endpoints) as wire:
            async with connect(wire.address) as etcd, registered(etcd):
                await live_with(watched, 1)
                wire.freeze()  # Just after a renewal, which is the worst moment.
                return await seconds(live_with(watched, 0))


def leader_fails(fault):
    async def scenario():
        with etcd_cluster(size=3, partitionable=True) as cluster:
            leader = cluster.leader()
            async with AsyncExitStack() as stack:
                watched = await stack.enter_async_context(watch(await connection_to(stack, cluster, leader)))
                writer = await stack.enter_async_context(
                    connect(next(m for m in cluster.members if m is not leader).address)
                )
                await asyncio.sleep(random.uniform(0, 1.5))
                getattr(leader, fault)()
                started = time.monotonic()
                await until(watched, lambda snapshot: snapshot.status == "stale")
                await write(writer, worker(1))
                await live_with(watched, 1)
                return time.monotonic() - started

    return scenario


SCENARIOS = [
    ("Lease revoked: back", lease_revoked, 4),
    ("Process paused past its TTL: back", process_paused, 4),
    ("Key overwritten with junk: repaired", key_overwritten, 4),
    ("etcd back after 30 s: live", after_etcd_returns("kill", 30), 3),
    ("etcd wiped: all back", after_etcd_returns("wipe", 2), 3),
    ("etcd restored: all back", after_etcd_returns("restore", 2), 3),
    ("etcd wiped, 500 connections: all back", after_etcd_returns("wipe", 2, 500), 3),
    ("Watcher cut off past a compaction: current", compacted_meanwhile, 3),
    ("Link frozen: stale", link_frozen, 5),
    ("The watcher's member, the leader, killed: current", leader_fails("kill"), 6),
    ("The same, frozen", leader_fails("freeze"), 6),
    ("The same, isolated", leader_fails("isolate"), 6),
    ("Host lost: gone", host_lost, 10.5),
]


async def run():
    for title, scenario, limit in SCENARIOS:
        show(title, max([await scenario() for _ in range(3)]), "s", at_most(limit))
