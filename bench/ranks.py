"""A channel from a leader to four ranks: 1 kB, lock-step"""

import statistics
from contextlib import AsyncExitStack

from tests.rig.ports import free_port

from .fleets import stocked
from .report import better_than, show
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


async def run():
    async with stocked({}) as (cluster, _):
        kinds = "async", "sync", *PEERS
        rounds = [{kind: await round_ms(kind, cluster.endpoints) for kind in kinds} for _ in range(3)]
    found = {kind: statistics.median(each[kind] for each in rounds) for kind in kinds}
    others = {"polled_queue": found["plain"], "lean_polled_queue": found["lean"], "bare_grpc": found["bare"]}
    for kind in ("async", "sync"):
        show(f"One round, {kind}", found[kind], "ms", better_than("polled queue", 5), **others)
