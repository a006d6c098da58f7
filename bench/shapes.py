"""Other shapes of fleet, at 2,000 workers"""

from functools import partial

from tests.rig import records

from .fleets import ENDPOINT, FIRST_ID, card, fleet, stocked, worker
from .report import show
from .watchers import at_a_steady_rate, compare, measure, until_seen, watcher

SIZE = 2000


def _endpoint(number):
    return f"bench.c{number % 500}.generate"


def _with_lifecycle(number, **fields):
    own = {"url": f"http://node-{number}:8000", "incarnation": f"{number:012x}", "since": 1.7e9, "claimed": number}
    return worker(number) | records.lifecycle(FIRST_ID + number, ENDPOINT, **own, **fields)


def _with_adapters(number):
    loras = (card(number, distinct=False, adapter=f"lora-{each}") for each in range(200))
    return worker(number) | {key: value for lora in loras for key, value in lora.items()}


LARGE = {"user_data": "x" * 28_400}
SHAPES = {
    "equal cards": (SIZE, partial(worker, distinct=False), partial(card, distinct=False)),
    "registered by rollbook": (SIZE, _with_lifecycle, card),
    "groups of 8": (SIZE, lambda n: _with_lifecycle(n, group={"name": f"g{n // 8}", "rank": n % 8, "size": 8}), card),
    "500 endpoints": (SIZE, lambda n: worker(n, _endpoint(n)), lambda n, **rest: card(n, _endpoint(n), **rest)),
    "30 kB cards": (SIZE, partial(worker, fields=LARGE), partial(card, fields=LARGE)),
    "200 workers with 200 adapters each": (200, _with_adapters, card),
}


async def run():
    for title, (size, make, update) in SHAPES.items():
        async with stocked(fleet(size, make)) as (cluster, etcd):
            play = partial(measure, cluster=cluster, etcd=etcd, size=size, update=update, samples=1)
            ours, floor = (await compare({kind: partial(play, kind) for kind in ("async", "floor")}, 3)).values()
        show(f"First snapshot, {title}", ours.first_ms, "ms", floor=floor.first_ms)
        show(f"CPU per update, {title}", ours.cpu_ms, "ms", floor=floor.cpu_ms)
    async with stocked(fleet(SIZE)) as (cluster, etcd):
        costs = {}
        for kind in ("async", "floor"):
            async with watcher(kind, cluster.endpoints, SIZE) as watching:
                await watching.event("started")
                await watching.event("synced")
                noise = [worker(number, f"neighbour.{kind}.generate") for number in range(1000)]
                armed, _, seen = await until_seen(etcd, watching, partial(at_a_steady_rate, etcd, noise, 500))
                costs[kind] = seen["cpu"] - armed["cpu"]
        show("CPU per event of a busy neighbouring namespace", costs["async"], "ms", floor=costs["floor"])
        for kind, title in (("async", "on one scope"), ("narrowed", "each with its own selector")):
            figures = await measure(kind, cluster, etcd, SIZE, samples=1, subscriptions=1000)
            show(f"CPU per update, 1,000 subscriptions {title}", figures.cpu_ms, "ms")
