"""The other interfaces"""

import asyncio
import subprocess
from functools import partial

import aiohttp
import grpc

from rollbook.watchers.wire import SERVICE
from tests.rig.processes import rollbook
from tests.rig.programs import BIN
from tests.rig.records import write

from .fleets import card, fleet, stocked, worker
from .report import at_most, milliseconds, show
from .watchers import compare, measure


def http_worker(number):
    return worker(number, transport={"http": f"http://node-{number}:8000"})


def command(*arguments):
    async def run_it():
        process = await asyncio.create_subprocess_exec(BIN / "rollbook", *arguments, stdout=subprocess.DEVNULL)
        assert await process.wait() == 0

    return run_it


async def run():
    show("`rollbook --help`", await milliseconds(command("--help")), "ms", at_most(250))
    for size in (100, 2000, 20_000):
        async with stocked(fleet(size, http_worker)) as (cluster, etcd):
            for words in ("ls", "ls --json"):
                time = await milliseconds(command(*words.split(), "--etcd", cluster.endpoints), 3)
                goals = [at_most(500)] if (words, size) == ("ls", 100) else []
                show(f"`rollbook {words}`, {size:,} workers", time, "ms", *goals)
            with rollbook("serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", etcd=cluster.endpoints) as server:
                address = (await server.says("gRPC on")).partition(",")[0]
                await command("wait", "--relay", address)()
                await requests(etcd, address, await server.says("HTTP on"), size)
                if size == 2000:
                    await watches(cluster, etcd, size, address)


async def watches(cluster, etcd, size, relay):
    kinds = "async", "sync", "relay"
    found = await compare({kind: partial(measure, kind, cluster, etcd, size, relay=relay) for kind in kinds}, 5)
    direct = found.pop("async")
    for kind, ours in found.items():
        show(f"First snapshot, {kind}, {size:,} workers", ours.first_ms, "ms", direct=direct.first_ms)
        show(f"Put to visible, {kind}, {size:,} workers", ours.visible_ms, "ms", direct=direct.visible_ms)
        show(f"CPU per update, {kind}, {size:,} workers", ours.cpu_ms, "ms", direct=direct.cpu_ms)


async def requests(etcd, address, url, size):
    """The fleet changes before each one, so that no answer can simply be repeated."""

    async def timed(ask):
        times = []
        for step in range(5):
            await write(etcd, card(1, taints=[f"{id(ask)}.{step}"]))
            await asyncio.sleep(0.02)
            times.append(await milliseconds(ask, 1))
        return sorted(times)[2]

    async with grpc.aio.insecure_channel(address) as channel, aiohttp.ClientSession() as session:

        async def get_snapshot():
            async for _ in channel.unary_stream(f"/{SERVICE}/GetSnapshot")(b""):
                pass

        show(f"gRPC `GetSnapshot`, {size:,} workers", await timed(get_snapshot), "ms")
        for feed in ("prometheus", "traefik", "snapshot"):

            async def get_feed(feed=feed):
                await (await session.get(f"{url}feeds/{feed}", raise_for_status=True)).read()

            show(f"`/feeds/{feed}`, {size:,} workers", await timed(get_feed), "ms")
