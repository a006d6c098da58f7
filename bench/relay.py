"""`serve` with 1,000 subscribers, and beside etcd's grpc-proxy"""

import asyncio
import statistics
import time
from contextlib import AsyncExitStack

import grpc

from rollbook.discovery.etcd import etcd_pb2
from rollbook.watchers.wire import SERVICE
from rollbook.watchers.wire import discovery_pb2 as pb
from tests.rig.processes import cpu_seconds, resident_mib, rollbook
from tests.rig.processes import run as run_command
from tests.rig.records import write

from .fleets import card, fleet, stocked
from .report import at_most, better_than, show, within
from .watchers import subject

SUBSCRIBERS, CONNECTIONS, UPDATES = 1000, 50, 40
LOAD_SECONDS = 4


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


async def under_load(etcd, pid, open_stream, rate):
    """The server's CPU for each change, and how long after the last one all of 100 subscribers have had it."""

    async def read_to(stream, marker):
        while marker not in await stream.read():
            pass

    last = f"last-{time.time()}"
    updates = [card(step % 200, taints=[f"{last[5:]}.{step}"]) for step in range(LOAD_SECONDS * rate)]
    streams = [await open_stream() for _ in range(100)]
    reads, cpu = asyncio.gather(*(read_to(each, last.encode()) for each in streams)), cpu_seconds(pid)
    started = time.monotonic()

    async def put(step, update):
        await asyncio.sleep(started + step / rate - time.monotonic())
        await write(etcd, update)

    await asyncio.gather(*(put(*each) for each in enumerate(updates)))
    sent = time.monotonic()
    await write(etcd, card(0, taints=[last]))
    await reads
    lag, cpu = time.monotonic() - sent, cpu_seconds(pid) - cpu
    for stream in streams:
        stream.cancel()
    return cpu / len(updates) * 1e3, lag * 1e3


async def beside_the_proxy():
    async def from_serve():
        await (stream := ours.unary_stream(f"/{SERVICE}/Watch")(b"")).read()
        return stream

    async def from_proxy():
        stream = theirs.stream_stream("/etcdserverpb.Watch/Watch")()
        await stream.write(
            etcd_pb2.Watch(create={"key": b"v1/instances/", "range_end": b"v1/mdc0"}).SerializeToString()
        )
        await stream.read()
        return stream

    async with stocked(fleet(200)) as (cluster, etcd):
        for rate, goal in (20, within("proxy", 1)), (400, better_than("proxy", 2)):
            with rollbook("serve", "--grpc", "127.0.0.1:0", etcd=cluster.endpoints) as server:
                address = (await server.says("gRPC on")).partition(",")[0]
                await run_command("wait", "--relay", address)
                async with grpc.aio.insecure_channel(address) as ours:
                    cpu, lag = await under_load(etcd, server.pid, from_serve, rate)
            with cluster.grpc_proxy() as address:
                async with grpc.aio.insecure_channel(address) as theirs:
                    await theirs.channel_ready()
                    its_cpu, its_lag = await under_load(etcd, cluster.proxy_pid, from_proxy, rate)
            show(f"100 subscribers, {rate} changes a second: CPU for each change", cpu, "ms", goal, proxy=its_cpu)
            show(f"100 subscribers, {rate} changes a second: lag", lag, "ms", at_most(50), proxy=its_lag)


async def run():
    await with_a_thousand()
    await beside_the_proxy()


async def with_a_thousand():
    async with stocked(fleet(200)) as (cluster, etcd):
        with rollbook("serve", "--grpc", "127.0.0.1:0", etcd=cluster.endpoints) as server:
            address = (await server.says("gRPC on")).partition(",")[0]
            await run_command("wait", "--relay", address)
            last, cpu, size, mib = await fan_out(
                address, server.pid, lambda step: write(etcd, card(1, taints=[str(step)]))
            )
            show("etcd watchers: the fleet's, and that of its own record", cluster.watchers(), "", at_most(2))
    async with subject("bare_relay.py", size) as bare:
        address = (await bare.event("listening"))["address"]
        bare_last, bare_cpu, _, bare_mib = await fan_out(address, bare.process.pid, bare.tell)
    show("Put to the last subscriber", last, "ms", within("bare writes", 1.5), bare_writes=bare_last)
    show("Server CPU per update", cpu, "ms", within("bare writes", 1.5), bare_writes=bare_cpu)
    show("Server memory", mib, "MiB", bare_writes=bare_mib)
