"""A confirmed drain of an idle llama-server"""

import asyncio
import secrets
import statistics
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import grpc

from rollbook.watchers import drain, frontends, uncordon, watch
from rollbook.watchers.wire import SERVICE
from rollbook.watchers.wire import discovery_pb2 as pb
from tests.rig.llama import Llama, write_tiny_model
from tests.rig.processes import Process, rollbook
from tests.rig.waiting import live_with

from .fleets import stocked
from .interfaces import command
from .report import at_most, milliseconds, show
from .watchers import subject

PROCESSES, IDLE_SECONDS = 4, 4
# Longer than a frontend puts off its next write, so that each drain begins on a fleet at rest.
REST = 0.25
TOKEN = secrets.token_hex(16)


class Stage:
    """One worker, one `serve`, and the ways to drain that worker. Each insists on a proof."""

    def __init__(self, cluster, etcd, worker, relay, channel):
        self.cluster, self.etcd, self.worker, self.relay = cluster, etcd, worker, relay
        self.by_command = command("drain", worker, "--yes", "--etcd", cluster.endpoints)
        self._call = channel.unary_stream(
            f"/{SERVICE}/Drain", pb.CordonRequest.SerializeToString, pb.DrainProgress.FromString
        )
        self._crowds = []

    async def by_library(self):
        assert [each.phase for each in await drain(self.etcd, self.worker, force=True)] == ["idle"]

    async def by_grpc(self):
        request = pb.CordonRequest(target=pb.Target(worker=self.worker), force=True)
        told = [each async for each in self._call(request, metadata=[("authorization", f"Bearer {TOKEN}")])]
        assert told[-1].phase == pb.DrainProgress.IDLE

    async def add_pools(self, stack, count, kind):
        arguments = count // PROCESSES, kind, self.relay if kind == "relay" else self.cluster.endpoints
        self._crowds += [await stack.enter_async_context(subject("frontends.py", *arguments)) for _ in range(PROCESSES)]
        await self._until_routed_to()

    async def measure(self, way, repeats):
        """The medians of a drain's milliseconds, and of its writes to etcd."""
        times, writes = [], []
        for _ in range(repeats):
            before = self.cluster.revision()
            times.append(await milliseconds(way, 1))
            await asyncio.sleep(REST)
            writes.append(self.cluster.revision() - before)
            await uncordon(self.etcd, self.worker)
            await self._until_routed_to()
        return statistics.median(times), statistics.median(writes)

    async def idle_writes(self):
        before = self.cluster.revision()
        await asyncio.sleep(IDLE_SECONDS)
        return self.cluster.revision() - before

    async def _until_routed_to(self):
        for crowd in self._crowds:
            await crowd.tell("")
            await crowd.event("routing")
        await asyncio.sleep(REST)


@asynccontextmanager
async def staged(llama, pools, kind):
    async with stocked({}) as (cluster, etcd), AsyncExitStack() as stack:
        start = partial(rollbook, etcd=cluster.endpoints)
        stack.enter_context(start("register", "--url", llama.url))
        server = stack.enter_context(start("serve", "--grpc", "127.0.0.1:0", env={"ROLLBOOK_CONTROL_TOKEN": TOKEN}))
        relay = await server.says("gRPC on")
        async with watch(etcd) as fleet:
            (worker,) = (await live_with(fleet, 1)).workers
        stage = Stage(cluster, etcd, worker, relay, await stack.enter_async_context(grpc.aio.insecure_channel(relay)))
        await stage.add_pools(stack, pools, kind)
        yield stage


async def run():
    with tempfile.TemporaryDirectory() as folder:
        llama = Llama(write_tiny_model(Path(folder) / "tiny.gguf"))
        with Process(*llama.command):
            await with_a_hundred(llama)
            await with_a_thousand(llama)


async def with_a_hundred(llama):
    async with staged(llama, 100, "etcd") as stage:
        for name, way in ("the library", stage.by_library), ("gRPC", stage.by_grpc):
            show(f"100 pools on etcd, by {name}", (await stage.measure(way, 7))[0], "ms", at_most(100))
        listing = await milliseconds(command("ls", "--etcd", stage.cluster.endpoints), 3)
        show("100 pools on etcd, by the command", (await stage.measure(stage.by_command, 3))[0], "ms", ls=listing)
    async with staged(llama, 100, "relay") as stage:
        taken, _ = await stage.measure(stage.by_library, 7)
        show("100 pools behind one `serve`, by the library", taken, "ms", at_most(100))


async def with_a_thousand(llama):
    for kind, place in ("etcd", "on etcd"), ("relay", "behind one `serve`"):
        async with staged(llama, 1000, kind) as stage:
            taken, writes = await stage.measure(stage.by_library, 3)
            show(f"1,000 pools {place}: a drain", taken, "ms")
            show(f"1,000 pools {place}: its writes to etcd", writes, "")
            by_command = await milliseconds(command("frontends", "--etcd", stage.cluster.endpoints), 3)
            listing = await milliseconds(partial(frontends, stage.etcd), 3)
            show(f"1,000 pools {place}: `frontends`", listing, "ms", command=by_command)
            show(f"1,000 pools {place}: writes while idle", await stage.idle_writes(), "", at_most(0))
