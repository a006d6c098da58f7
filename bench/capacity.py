"""What one etcd member holds, on the same two cores as its clients"""

import asyncio
import statistics
import time

from tests.rig.processes import cpu_seconds, resident_mib
from tests.rig.records import write

from .fleets import card, fleet, stocked
from .report import at_most, show
from .watchers import subject

IDLE_SECONDS = 30


async def idle_percent(pid):
    before = cpu_seconds(pid)
    await asyncio.sleep(IDLE_SECONDS)
    return (cpu_seconds(pid) - before) / IDLE_SECONDS * 100


async def run():
    for leases in (1000, 10_000):
        await many_leases(leases, 1000)
    for watchers in (100, 1000):
        await many_watchers(watchers)
    await large_list()


async def many_leases(leases, connections):
    async with stocked({}) as (cluster, _):
        pid, title = cluster.members[0].process.pid, f"{leases:,} leases on {connections:,} connections"
        async with subject(
            "crowd.py", "leases", leases, connections, env={"ETCD_ENDPOINTS": cluster.endpoints}
        ) as crowd:
            await crowd.event("ready")
            show(f"{title}: etcd's CPU", await idle_percent(pid), "% of a core")
            show(f"{title}: etcd's memory", resident_mib(pid), "MiB")
            await crowd.tell("")
            troubles = await crowd.event("answer")
            show(f"{title}: leases lost", troubles["lost"], "", at_most(0))
            show(f"{title}: reconnects", troubles["reconnecting"], "")


async def many_watchers(watchers):
    async with stocked(fleet(100)) as (cluster, etcd):
        pid, title = cluster.members[0].process.pid, f"{watchers:,} direct watchers"
        async with subject(
            "crowd.py", "watchers", watchers, watchers, env={"ETCD_ENDPOINTS": cluster.endpoints}
        ) as crowd:
            await crowd.event("ready")
            idle, times = await idle_percent(pid), []
            began, cpu = time.monotonic(), cpu_seconds(pid)
            for step in range(50):
                started = time.monotonic()
                await crowd.tell(await write(etcd, card(1, taints=[str(step)])))
                times.append(((await crowd.event("answer"))["at"] - started) * 1e3)
            busy = cpu_seconds(pid) - cpu - idle / 100 * (time.monotonic() - began)
            show(f"{title}: etcd's CPU when idle", idle, "% of a core")
            show(f"{title}: etcd's CPU per update", busy / 50 * 1e3, "ms")
            show(f"{title}, in one process: put to the last", statistics.median(times), "ms")


async def large_list():
    async with stocked(fleet(20_000)) as (cluster, _):
        pid = cluster.members[0].process.pid
        cpu = cpu_seconds(pid)
        async with subject("crowd.py", "watchers", 5, 5, env={"ETCD_ENDPOINTS": cluster.endpoints}) as crowd:
            await crowd.event("ready")
        show("etcd's CPU for one list of 20,000 workers", (cpu_seconds(pid) - cpu) / 5 * 1e3, "ms")
