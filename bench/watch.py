"""The watch beside Dynamo and the floor"""

from contextlib import AsyncExitStack
from functools import partial

from tests.rig.programs import ROOT

from .fleets import fleet, stocked
from .report import at_most, better_than, show, within
from .watchers import compare, first_snapshots, measure

SIZES = 100, 500, 2000, 20_000, 100_000
# Dynamo reads its list in one reply of at most 4 MiB.
DYNAMO_LIMIT = 2000
ROWS = (
    ("first_ms", "Connect to first snapshot", "ms"),
    ("visible_ms", "Put to visible", "ms"),
    ("cpu_ms", "CPU per taint update", "ms"),
    ("mib", "Resident memory", "MiB"),
)
GOALS = {
    (100, "first_ms"): [better_than("Dynamo", 1.5)],
    (2000, "first_ms"): [better_than("Dynamo", 20)],
    (2000, "visible_ms"): [better_than("Dynamo", 4), within("floor", 1.15)],
    (2000, "cpu_ms"): [better_than("Dynamo", 10), within("floor", 1.3)],
    (2000, "mib"): [better_than("Dynamo", 2.5)],
}
# The sizes whose goals are close get more rounds, and more first snapshots, of which a round has only one.
CLOSE_SIZES = {size for size, _ in GOALS}
# For each sample Dynamo opens a new watch, which takes as long as all the samples of the others.
SAMPLES = {"async": 15, "floor": 15, "dynamo": 3}


def goals(size, row):
    if size <= DYNAMO_LIMIT:
        return GOALS.get((size, row), [within("Dynamo", 1)])
    return {"first_ms": [within("floor", 3)], "cpu_ms": [within("at 100", 1.3)]}.get(row, [])


async def run():
    plot({size: await at_size(size) for size in SIZES}, ROOT / "build/cost.svg")


async def at_size(size):
    kinds = [kind for kind in SAMPLES if kind != "dynamo" or size <= DYNAMO_LIMIT]
    async with stocked(fleet(size)) as (cluster, etcd), AsyncExitStack() as stack:
        contestants = {kind: partial(measure, kind, cluster, etcd, size, samples=SAMPLES[kind]) for kind in kinds}
        if size > DYNAMO_LIMIT:
            small = await stack.enter_async_context(stocked(fleet(100)))
            contestants["small"] = partial(measure, "async", *small, 100, samples=1)
        found = await compare(contestants, 5 if size in CLOSE_SIZES else 3)
        if size in CLOSE_SIZES:
            for kind, first_ms in (await first_snapshots(kinds, cluster, size, 31)).items():
                found[kind] = found[kind]._replace(first_ms=first_ms)
    for row, title, unit in ROWS:
        ours, floor, dynamo = (getattr(found.get(kind), row, None) for kind in ("async", "floor", "dynamo"))
        at_100 = found["small"].cpu_ms if row == "cpu_ms" and size > DYNAMO_LIMIT else None
        show(f"{title}, {size:,} workers", ours, unit, *goals(size, row), Dynamo=dynamo, floor=floor, at_100=at_100)
    if size > DYNAMO_LIMIT:
        show(f"Memory per worker, {size:,} workers", found["async"].grown_mib * 1024 / size, "KiB", at_most(3))
    return found


def plot(results, path):
    from matplotlib.figure import Figure  # Late, so that it weighs on no measurement.

    figure = Figure(figsize=(11, 2.9), layout="constrained")
    for axes, (row, title, unit) in zip(figure.subplots(1, 4), ROWS, strict=True):
        for kind, label, style in (
            ("dynamo", "Dynamo 1.6.1", "C3o-"),
            ("async", "rollbook", "C0o-"),
            ("floor", "floor", "C7.--"),
        ):
            points = [(size, getattr(found[kind], row)) for size, found in results.items() if kind in found]
            axes.loglog(*zip(*points, strict=True), style, label=label)
        axes.set(title=f"{title} ({unit})", xlabel="workers")
        axes.title.set_size(10)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "25" else "")
        axes.grid(alpha=0.3)
    figure.axes[2].legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None})
