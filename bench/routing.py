"""Selection, picks and broadcast"""

import asyncio
import statistics
import time
from functools import partial
from itertools import count

import aiohttp

from rollbook.discovery._support.open_files import raise_file_limit
from rollbook.watchers import Selector, watch
from rollbook.watchers.routing import broadcast, http_request, pool, select
from tests.rig import records
from tests.rig.records import Offline
from tests.rig.waiting import eventually

from .fleets import ENDPOINT, FIRST_ID, card, fleet, worker
from .report import at_most, microseconds, milliseconds, show, within
from .watchers import subject

SPLIT = records.manifest("llama", "bench", splits=[{"where": ["taint=v2"], "percent": 5}])


def weighted(number):
    taints = ["canary"] if number < 5 else ["v2"] if number % 10 == 9 else []
    return worker(number, taints=taints) | records.lifecycle(FIRST_ID + number, ENDPOINT, weight=1 + 2 * (number % 2))


async def run():
    for size in (10, 1000, 20_000):
        offline = Offline(fleet(size, lambda number: worker(number, taints=["canary"] if number < 5 else [])))
        selection(offline, size)
        await picks(offline, size)
        await picks(Offline(fleet(size, weighted) | SPLIT), size, ", with weights and a split")
    raise_file_limit()  # Bare aiohttp keeps a connection to each worker.
    async with subject("http_workers.py", 1000) as server:
        ports = (await server.event("listening"))["ports"]
        for size in (10, 1000):
            await fan_out([f"http://127.0.0.1:{port}" for port in ports[:size]])


def selection(offline, size):
    canary, steps = Selector(model="llama", taints={"canary"}), count()
    select(offline.view.current, canary)
    snapshots = iter([offline.write(card(7, taints=[f"step={next(steps)}"])) for _ in range(1000)])
    show(f"Select 5 of {size:,}, after a change", microseconds(lambda: select(next(snapshots), canary), 200), "µs")


async def picks(offline, size, shared=""):
    async def factory(target):
        return target.url

    async with watch(offline) as watched, pool(watched, factory) as workers:
        await eventually(lambda: len(workers.clients) == size)
        for number, each in enumerate(watched.current.workers.values()):
            workers.report_load(each, each.weight * (8 + number % 3))  # An idle worker would end the search at once.
        where, keys = Selector(model="llama"), map(str, count())
        ways = {
            strategy: partial(workers.pick, where, strategy=strategy)
            for strategy in ("least_in_flight", "round_robin", "random")
        }
        ways["sticky"] = lambda: workers.pick(where, key=next(keys))
        ways["affinity"] = lambda: workers.pick(where, affinity=next(keys))
        ways["with a preference"] = partial(workers.pick, Selector(model="llama", prefer={"canary": 1}))
        for title, pick in ways.items():
            pick()
            show(f"Pick among {size:,}{shared}, {title}", microseconds(pick), "µs", at_most(5))
        started = time.perf_counter()
        for _ in range(10_000):
            async with workers.acquire(where):
                pass
        show(f"Acquire and release among {size:,}{shared}", (time.perf_counter() - started) * 100, "µs")


async def fan_out(urls):
    async def bare():
        async def post(url):
            async with session.post(f"{url}/reset") as response:
                return await response.json()

        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*map(post, urls))

    async def ours():
        async with http_request("POST", "/reset") as call:
            assert len((await broadcast(watched, call)).values) == len(urls)

    offline = Offline(fleet(len(urls), lambda number: worker(number, transport={"http": urls[number]})))
    async with watch(offline) as watched:
        goals = [within("bare aiohttp", 1.3)] if len(urls) == 1000 else []
        turns = [(await milliseconds(ours, 1), await milliseconds(bare, 1)) for _ in range(11)]
        taken, floor = map(statistics.median, zip(*turns, strict=True))
        show(f"Broadcast to {len(urls):,}", taken, "ms", *goals, bare_aiohttp=floor)
