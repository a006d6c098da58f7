"""Feeds and templates, after one change"""

import asyncio
import statistics
import tempfile
import time
from itertools import product
from pathlib import Path

import aiohttp

from rollbook.watchers.driving.push.wanted import wanted_by
from rollbook.watchers.outputs.feeds import FEEDS
from rollbook.watchers.outputs.options import RenderOptions
from rollbook.watchers.outputs.template import template_format
from tests.rig.processes import rollbook
from tests.rig.processes import run as run_command
from tests.rig.records import Offline, gone, write

from .fleets import FIRST_ID, card, fleet, stocked, worker
from .report import show

_TEMPLATE = """{% for route in routes %}upstream {{ route.id }} {
{% for worker in route.workers %}    server {{ worker.address }} weight={{ worker.weight }};
{% endfor %}}
{% endfor %}"""


def addressed_worker(number, **options):
    return worker(number, transport={"http": f"http://10.0.{number >> 8}.{number & 255}:8000"}, **options)


def milliseconds(source, render):
    """The first time, and the median of five more."""
    times = []
    for step in range(6):
        snapshot = source.write(card(1, taints=[f"{id(render)}.{step}"]))
        started = time.perf_counter()
        render(snapshot, RenderOptions())
        times.append((time.perf_counter() - started) * 1e3)
    return times[0], statistics.median(times[1:])


async def replaced(path, since):
    """The milliseconds until there is another file at this path."""

    def identity():
        return path.exists() and path.stat().st_mtime_ns

    before = identity()
    async with asyncio.timeout(60):
        while identity() == before:
            await asyncio.sleep(0.002)
    return (time.perf_counter() - since) * 1e3


async def through_the_command(template, size=20_000):
    """A worker leaves, five times."""
    async with stocked(fleet(size, addressed_worker)) as (cluster, etcd):
        choices = {name: ("--feed", name) for name in ("snapshot", "prometheus", "traefik")}
        for turn, (name, flags) in enumerate((choices | {"a template": ("--template", template)}).items()):
            path, started, times = template.with_name(f"output-{turn}"), time.perf_counter(), []
            with rollbook("watch", "--output", path, *flags, etcd=cluster.endpoints) as watcher:
                first = await replaced(path, started)
                await watcher.says(f"{FIRST_ID + size - 1:x}")
                for number in range(5 * turn, 5 * turn + 5):
                    await asyncio.sleep(0.3)
                    leaving = write(etcd, gone(addressed_worker(number)))
                    times.append((await asyncio.gather(replaced(path, time.perf_counter()), leaving))[0])
            title = f"`watch --output`, {name}, {size:,} workers: put to file"
            show(title, statistics.median(times), "ms", start_to_first_file=first)


async def through_http(size=20_000, models=200):
    """A proxy that polls, for all of the fleet or a part of it. A worker changes before each request."""

    def make(number):
        return addressed_worker(number, model=f"model-{number % models}")

    async with stocked(fleet(size, make)) as (cluster, etcd), aiohttp.ClientSession(raise_for_status=True) as session:
        with rollbook("serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", etcd=cluster.endpoints) as server:
            url, address = await server.says("HTTP on"), (await server.says("gRPC on")).partition(",")[0]
            await run_command("wait", "--relay", address, "-w", "model=model-0")
            for feed, query in product(("snapshot", "prometheus", "traefik"), ("", "?scope=bench", "?model=model-0")):
                times = []
                for _ in range(6):
                    await write(etcd, card(0, model="model-0", taints=[str(time.time())]))
                    started = time.perf_counter()
                    await (await session.get(f"{url}feeds/{feed}{query}")).read()
                    times.append((time.perf_counter() - started) * 1e3)
                title = f"`/feeds/{feed}{query}`, {size:,} workers in {models} models"
                show(title, statistics.median(times[1:]), "ms", the_first=times[0])


async def run():
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "upstreams.j2").write_text(_TEMPLATE)
        renderings(FEEDS | {"a template": template_format(path)})
        await through_the_command(path)
    await through_http()


def with_adapters(number):
    return addressed_worker(number) | fleet(200, lambda each: card(number, adapter=f"lora-{each}"))


def renderings(formats):
    renderers = {name: each.render for name, each in formats.items()} | {"push": wanted_by}
    for size in (100, 2000, 20_000):
        source = Offline(fleet(size, addressed_worker))
        for name, render in renderers.items():
            if (name, size) != ("llm-d", 20_000):  # More than llm-d reads.
                first, later = milliseconds(source, render)
                show(f"{name}, {size:,} workers", later, "ms", the_first=first)
    source = Offline(fleet(200, with_adapters))
    for name in "traefik", "nginx", "a template":
        show(f"{name}, 200 workers with 200 adapters each", milliseconds(source, renderers[name])[1], "ms")
