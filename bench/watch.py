"""The watch beside Dynamo and the floor"""

from functools import partial

from tests.rig.programs import ROOT

from .fleets import fleet, stocked
from .report import at_most, better_than, show, within
from .watchers import compare, measure

SIZES = 100, 500, 2000, 20_000, 100_000
# Dynamo reads its list in one reply of at most 4 MiB.
DYNAMO_LIMIT = 2000
ROWS = (
    ("first_ms", "Connect to first snapshot", "ms"),
    ("visible_ms", "Put to visible", "ms"),
    ("cpu_ms", "CPU per taint update", "ms"),
    ("mib", "Resident memory", "MiB"),
)


def goals(size, row):
    if size == 2000:
        times = {"first_ms": 10, "visible_ms": 4, "cpu_ms": 10, "mib": 2}[row]
        return [better_than("Dynamo", times), *([within("floor", 1.25)] if row == "visible_ms" else [])]
    if size < 2000:
        return [within("Dynamo", 1)]
    return {"first_ms": [within("floor", 3)], "cpu_ms": [within("at 100", 1.3)]}.get(row, [])


async def run():
    results = {}
    for size in SIZES:
        async with stocked(fleet(size)) as large, stocked(fleet(100)) as small:
            contestants = {kind: partial(measure, kind, *large, size) for kind in ("async", "floor")}
            if size <= DYNAMO_LIMIT:
                contestants["dynamo"] = partial(measure, "dynamo", *large, size)
            else:
                contestants["small"] = partial(measure, "async", *small, 100)
            found = results[size] = await compare(contestants)
        for row, title, unit in ROWS:
            ours, floor, dynamo = (getattr(found.get(kind), row, None) for kind in ("async", "floor", "dynamo"))
            at_100 = found["small"].cpu_ms if row == "cpu_ms" and size > 2000 else None
            show(f"{title}, {size:,} workers", ours, unit, *goals(size, row), Dynamo=dynamo, floor=floor, at_100=at_100)
        if size > 2000:
            show(f"Memory per worker, {size:,} workers", found["async"].grown_mib * 1024 / size, "KiB", at_most(3))
    plot(results, ROOT / "build/cost.svg")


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
