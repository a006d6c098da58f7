"""A channel from a leader to four ranks: 1 kB, lock-step"""

import statistics
import sys
import time
from contextlib import AsyncExitStack, ExitStack

from tests.rig.ports import free_port
from tests.rig.processes import Process

from .fleets import stocked
from .report import at_most, better_than, show
from .watchers import subject

PEERS = "plain", "lean", "bare"


async def round_ms(kind, endpoints):
    async with AsyncExitStack() as stack:
        port, ranks = free_port(), []
        for rank in range(5):
            ranks.append(
                await stack.enter_async_context(subject("rank.py", kind, rank, port, env={"ETCD_ENDPOINTS": endpoints}))
            )
            if kind in PEERS and rank == 0:
                await ranks[0].event("listening")
        return (await ranks[0].event("done"))["round_ms"]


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
        kinds = "async", "sync", *PEERS
        rounds = [{kind: await round_ms(kind, cluster.endpoints) for kind in kinds} for _ in range(3)]
        deaths = [await death_ms(cluster.endpoints, victim) for victim in (0, 2, 0, 2)]
    show("A rank or the leader killed, to the last waiter's error, at worst", max(deaths), "ms", at_most(1000))
    found = {kind: statistics.median(each[kind] for each in rounds) for kind in kinds}
    others = {"polled_queue": found["plain"], "lean_polled_queue": found["lean"], "bare_grpc": found["bare"]}
    for kind in ("async", "sync"):
        show(f"One round, {kind}", found[kind], "ms", better_than("polled queue", 5), **others)
