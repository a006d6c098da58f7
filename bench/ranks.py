"""A channel from a leader to its ranks, in lock-step: 1 kB to four, unless stated"""

import statistics
import sys
import time
from contextlib import AsyncExitStack, ExitStack

from rollbook.watchers.ranks import MAX_PAYLOAD_BYTES
from tests.rig.ports import free_port
from tests.rig.processes import Process

from .fleets import stocked
from .report import at_most, better_than, show
from .watchers import subject

PEERS = "plain", "lean", "bare"


async def round_ms(kind, endpoints, readers=4, size=1024, rounds=1000):
    """The readers share four processes."""
    async with AsyncExitStack() as stack:

        async def start(*ranks):
            process = subject("rank.py", kind, port, readers, rounds, size, *ranks, env={"ETCD_ENDPOINTS": endpoints})
            return await stack.enter_async_context(process)

        port = free_port()
        leader = await start(0)
        if kind in PEERS:
            await leader.event("listening")
        for first in range(1, 5):
            await start(*range(first, readers + 1, 4))
        return (await leader.event("done"))["round_ms"]


async def death_ms(endpoints, victim):
    with ExitStack() as stack:
        group = [
            stack.enter_context(Process(sys.executable, "tests/programs/rank.py", endpoints, rank, 4))
            for rank in range(4)
        ]
        for process in group:
            await process.says("assembled")
        dying = group.pop(victim)
        for process in group:
            process.tell("barrier")
            await process.says("entering")
        started = time.monotonic()
        dying.kill()
        for process in group:
            await process.says("lost")
        return (time.monotonic() - started) * 1e3


async def run():
    async with stocked({}) as (cluster, _):
        deaths = [await death_ms(cluster.endpoints, victim) for victim in (0, 2, 0, 2)]
        show("A rank or the leader killed, to the last waiter's error, at worst", max(deaths), "ms", at_most(1000))
        kinds = "async", "sync", *PEERS
        rounds = [{kind: await round_ms(kind, cluster.endpoints) for kind in kinds} for _ in range(3)]
        found = {kind: statistics.median(each[kind] for each in rounds) for kind in kinds}
        others = {"polled_queue": found["plain"], "lean_polled_queue": found["lean"], "bare_TLS": found["bare"]}
        for kind, lead in (("async", 10), ("sync", 7)):
            show(f"One round, {kind}", found[kind], "ms", better_than("polled queue", lead), **others)
        for title, shape, kinds in (
            ("1 MiB", {"size": 1 << 20, "rounds": 100}, ("async", "sync")),
            ("64 MiB", {"size": MAX_PAYLOAD_BYTES, "rounds": 6}, ("async", "sync")),
            ("64 ranks", {"readers": 63, "rounds": 200}, ("async",)),
        ):
            bare = await round_ms("bare", cluster.endpoints, **shape)
            for kind in kinds:
                show(f"{title}, {kind}", await round_ms(kind, cluster.endpoints, **shape), "ms", bare_TLS=bare)
