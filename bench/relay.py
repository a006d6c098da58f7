"""`serve` with 1,000 subscribers, and beside etcd's grpc-proxy"""

import asyncio
import re
import statistics
import time
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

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


@asynccontextmanager
async def subscribed(address, subscribe, subscribers, connections):
    """Streams that have had all that a server sends first."""
    async with AsyncExitStack() as stack:
        options = [("grpc.use_local_subchannel_pool", 1)]
        channels = [
            await stack.enter_async_context(grpc.aio.insecure_channel(address, options)) for _ in range(connections)
        ]
        yield [await subscribe(channels[number % connections]) for number in range(subscribers)]


async def to_serve(channel):
    stream = channel.unary_stream(f"/{SERVICE}/Watch")(b"")
    while any(first := await stream.read()) and pb.Update.FromString(first).more:
        pass
    return stream


async def to_proxy(channel):
    stream = channel.stream_stream("/etcdserverpb.Watch/Watch")(wait_for_ready=True)
    await stream.write(etcd_pb2.Watch(create={"key": b"v1/instances/", "range_end": b"v1/mdc0"}).SerializeToString())
    await stream.read()
    return stream


@asynccontextmanager
async def serving(cluster):
    with rollbook("serve", "--grpc", "127.0.0.1:0", etcd=cluster.endpoints) as server:
        address = (await server.says("gRPC on")).partition(",")[0]
        await run_command("wait", "--relay", address, env={"ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS": "60"})
        yield address, server.pid


async def fan_out(address, pid, change, subscribers=SUBSCRIBERS, connections=CONNECTIONS):
    """Milliseconds until the last subscriber has an update, the server's CPU for it, and its size."""
    async with subscribed(address, to_serve, subscribers, connections) as streams:
        times, cpu = [], cpu_seconds(pid)
        for step in range(UPDATES):
            reads = asyncio.gather(*(stream.read() for stream in streams))
            await asyncio.sleep(0.1)
            started = time.perf_counter()
            await change(step)
            received = await reads
            times.append((time.perf_counter() - started) * 1e3)
        return statistics.median(times), (cpu_seconds(pid) - cpu) / UPDATES * 1e3, len(received[0]), resident_mib(pid)


async def bare_fan_out(size, *shape):
    async with subject("bare_relay.py", size) as bare:
        return await fan_out((await bare.event("listening"))["address"], bare.process.pid, bare.tell, *shape)


class Load(NamedTuple):
    cpu_ms: float
    """The server's, for each change."""
    lag_ms: float
    """The 95th percentile of the time from a put until the subscriber that came last has it."""
    bytes: float
    """That a subscriber gets for each change."""


async def under_load(etcd, pid, streams, rate):
    """Changes the workers' cards in turn, and ends once every subscriber has had the last change."""
    tag, changes = f"load-{time.time_ns()}-", LOAD_SECONDS * rate
    updates = [card(step % 200, taints=[f"{tag}{step}"]) for step in range(changes)]
    last, sent, received = f"{tag}{changes - 1}".encode(), {}, []

    async def read(stream):
        message = b""
        while last not in message:
            message = await stream.read()
            if stream is streams[-1]:
                received.append((time.monotonic(), message))

    async def put(step, update):
        await asyncio.sleep(started + step / rate - time.monotonic())
        sent[step] = time.monotonic()
        await write(etcd, update)

    started, cpu = time.monotonic() + 0.1, cpu_seconds(pid)
    await asyncio.gather(*map(read, streams), *(put(*each) for each in enumerate(updates)))
    cpu = cpu_seconds(pid) - cpu
    seen = {int(step): at for at, message in received for step in re.findall(rf"{tag}(\d+)\"".encode(), message)}
    lag = statistics.quantiles((at - sent[step] for step, at in seen.items()), n=20)[-1]
    return Load(cpu / changes * 1e3, lag * 1e3, sum(len(message) for _, message in received) / changes)


async def beside_the_proxy():
    # A lone change may not wait, so at 20 a second there is a write for each. That is to cost no more than in 0.1.0.
    goals = {(100, 20): [within("proxy", 1.9)], (100, 400): [better_than("proxy", 2)], (1, 20): [], (1, 400): []}
    async with stocked(fleet(200)) as (cluster, etcd):
        for connections, rate in goals:
            async with serving(cluster) as (address, pid), subscribed(address, to_serve, 100, connections) as streams:
                ours = await under_load(etcd, pid, streams, rate)
            with cluster.grpc_proxy() as address:
                async with subscribed(address, to_proxy, 100, connections) as streams:
                    its = await under_load(etcd, cluster.proxy_pid, streams, rate)
            bare = (await bare_fan_out(round(ours.bytes), 100, connections))[1] if rate == 20 else None
            name = f"100 subscribers on {connections} connection{'s' * (connections > 1)}, {rate} changes a second"
            goal = goals[connections, rate]
            show(f"{name}: CPU for each change", ours.cpu_ms, "ms", *goal, proxy=its.cpu_ms, bare_writes=bare)
            show(f"{name}: lag", ours.lag_ms, "ms", at_most(50), proxy=its.lag_ms)
    show("What a subscriber gets for each change", ours.bytes, "bytes", proxy=its.bytes)


async def run():
    await with_a_thousand()
    await beside_the_proxy()


async def with_a_thousand():
    async with stocked(fleet(200)) as (cluster, etcd):
        async with serving(cluster) as (address, pid):
            last, cpu, size, mib = await fan_out(address, pid, lambda step: write(etcd, card(1, taints=[str(step)])))
            show("etcd watchers: the fleet's, and that of its own record", cluster.watchers(), "", at_most(2))
    bare_last, bare_cpu, _, bare_mib = await bare_fan_out(size)
    show("Put to the last subscriber", last, "ms", within("bare writes", 1.5), bare_writes=bare_last)
    show("Server CPU per update", cpu, "ms", within("bare writes", 1.5), bare_writes=bare_cpu)
    show("Server memory", mib, "MiB", bare_writes=bare_mib)
