"""Starting from the disk cache"""

import statistics
import sys
import tempfile

from tests.rig.processes import Process, finish

from .fleets import fleet, stocked
from .report import show, within

SIZE, ROUNDS = 2000, 7


async def first_view(status, **env):
    took, *view = (await finish(Process(sys.executable, "bench/subjects/first_view.py", env=env))).out.split()
    assert view == [status, str(SIZE)], view
    return float(took)


async def run():
    with tempfile.TemporaryDirectory() as folder:
        async with stocked(fleet(SIZE)) as (cluster, _):
            plain = {"ETCD_ENDPOINTS": cluster.endpoints}
            from_etcd = statistics.median([await first_view("live", **plain) for _ in range(ROUNDS)])
            await first_view("live", **plain, ROLLBOOK_CACHE_DIR=folder)
        cached = [await first_view("stale", **plain, ROLLBOOK_CACHE_DIR=folder) for _ in range(ROUNDS)]
    title = f"First snapshot of {SIZE:,}, with etcd refusing connections"
    show(title, statistics.median(cached), "ms", within("from etcd", 1), from_etcd=from_etcd)
