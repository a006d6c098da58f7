"""Beside Consul 1.7, with blocking queries"""

import json
import os
import subprocess
import sys

from tests.engines.installs import isolated
from tests.rig.programs import ROOT, conda, etcd

from .report import show

ROWS = (
    ("first_ms", "Connect to first list", "ms"),
    ("visible_ms", "Put to visible", "ms"),
    ("watcher_cpu_ms", "The watcher's CPU per update", "ms"),
    ("server_cpu_ms", "The server's CPU per update", "ms"),
    ("watcher_mib", "The watcher's memory", "MiB"),
    ("server_mib", "The server's memory", "MiB"),
)


async def run():
    """Consul may dial out, so both sides run in a network namespace that has only loopback."""
    conda("consul"), conda("llama-server"), etcd(os.environ.get("BENCH_ETCD", "3.5"))
    command = isolated(sys.executable, "-m", "bench.subjects.beside_consul")
    found = json.loads(subprocess.check_output(command, cwd=ROOT))
    for size, (ours, its) in found["watches"].items():
        for row, title, unit in ROWS:
            show(f"{title}, {int(size):,} workers", ours[row], unit, Consul=its[row])
    for title, unit, (ours, its) in ("memory", "MiB", found["idle_mib"]), ("CPU", "% of a core", found["idle_cpu"]):
        show(f"An idle sidecar's {title}", ours, unit, Consul_agent=its)
