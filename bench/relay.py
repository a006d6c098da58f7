"""`serve` with 1,000 subscribers"""

import asyncio
import statistics
import time
from contextlib import AsyncExitStack

import grpc

from rollbook.watchers.wire import SERVICE
from rollbook.watchers.wire import discovery_pb2 as pb
from tests.rig.processes import cpu_seconds, resident_mib, rollbook
from tests.rig.processes import run as run_command
from tests.rig.records import write

from .fleets import card, fleet, stocked
from .report import at_most, show, within
from .watchers import subject

SUBSCRIBERS, CONNECTIONS, UPDATES = 1000, 50, 40


async def fan_out(address, pid, change):
    """Milliseconds until the last subscriber has an update, the server's CPU for it, and its size."""
    async with AsyncExitStack() as stack:
        options = [("grpc.use_local_subchannel_pool", 1)]
        channels = [
            await stack.enter_async_context(grpc.aio.insecure_channel(address, options)) for _ in range(CONNECTIONS)
        ]
        streams = []
        for number in range(SUBSCRIBERS):
            streams.append(channels[number % CONNECTIONS].unary_stream(f"/{SERVICE}/Watch")(b""))
            while any(first := await streams[-1].read()) and pb.Update.FromString(first).more:
                pass
        times, cpu = [], cpu_seconds(pid)
        for step in range(UPDATES):
            reads = asyncio.gather(*(stream.read() for stream in streams))
            await asyncio.sleep(0.1)
            started = time.perf_counter()
            await change(step)
            received = await reads
            times.append((time.perf_counter() - started) * 1e3)
        return statistics.median(times), (cpu_seconds(pid) - cpu) / UPDATES * 1e3, len(received[0]), resident_mib(pid)


async def run():
    async with stocked(fleet(200)) as (cluster, etcd):
        with rollbook("serve", "--grpc", "127.0.0.1:0", etcd=cluster.endpoints) as server:
            address = (await server.says("gRPC on")).partition(",")[0]
            await run_command("wait", "--relay", address)
            last, cpu, size, mib = await fan_out(
                address, server.pid, lambda step: write(etcd, card(1, taints=[str(step)]))
            )
            show("etcd watchers", cluster.watchers(), "", at_most(1))
    async with subject("bare_relay.py", size) as bare:
        address = (await bare.event("listening"))["address"]
        bare_last, bare_cpu, _, bare_mib = await fan_out(address, bare.process.pid, bare.tell)
    show("Put to the last subscriber", last, "ms", within("bare writes", 1.5), bare_writes=bare_last)
    show("Server CPU per update", cpu, "ms", within("bare writes", 1.5), bare_writes=bare_cpu)
    show("Server memory", mib, "MiB", bare_writes=bare_mib)
