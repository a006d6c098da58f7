"""Feeds and templates, rendered after one change"""

import statistics
import tempfile
import time
from pathlib import Path

from rollbook.watchers.driving.push.wanted import wanted_by
from rollbook.watchers.outputs.feeds import FEEDS
from rollbook.watchers.outputs.options import Options
from rollbook.watchers.outputs.template import template_format
from tests.rig.records import Offline

from .fleets import card, fleet, worker
from .report import show

_TEMPLATE = """{% for route in routes %}upstream {{ route.id }} {
{% for worker in route.workers %}    server {{ worker.address }} weight={{ worker.weight }};
{% endfor %}}
{% endfor %}"""


def addressed_worker(number):
    return worker(number, transport={"http": f"http://10.0.{number >> 8}.{number & 255}:8000"})


def milliseconds(source, render):
    """The first time, and the median of five more."""
    times = []
    for step in range(6):
        snapshot = source.write(card(1, taints=[f"{id(render)}.{step}"]))
        started = time.perf_counter()
        render(snapshot, Options())
        times.append((time.perf_counter() - started) * 1e3)
    return times[0], statistics.median(times[1:])


async def run():
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "upstreams.j2").write_text(_TEMPLATE)
        formats = FEEDS | {"a template": template_format(path)}
    renderers = {name: each.render for name, each in formats.items()} | {"push": wanted_by}
    for size in (100, 2000, 20_000):
        source = Offline(fleet(size, addressed_worker))
        for name, render in renderers.items():
            if (name, size) != ("llm-d", 20_000):  # More than llm-d reads.
                first, later = milliseconds(source, render)
                show(f"{name}, {size:,} workers", later, "ms", the_first=first)
