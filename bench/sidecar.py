"""A sidecar beside a real llama-server, and beside a real vLLM"""

import asyncio
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rollbook.watchers import watch
from tests.engines.installs import install_all, isolated
from tests.rig.llama import Llama, write_tiny_model
from tests.rig.processes import Process, children, cpu_seconds, resident_mib, rollbook
from tests.rig.waiting import live_with

from .fleets import stocked
from .report import at_most, show, within

IDLE_SECONDS = 30


async def removal_ms(watched, pid):
    await asyncio.sleep(0.3)
    started = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    await live_with(watched, 0)
    return (time.perf_counter() - started) * 1e3


async def run():
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder) / "tiny.gguf")
        async with stocked({}) as (cluster, etcd), watch(etcd) as watched:
            beside, launched = [], []
            for _ in range(7):
                llama = Llama(model)
                with (
                    Process(*llama.command) as engine,
                    rollbook("register", "--url", llama.url, etcd=cluster.endpoints),
                ):
                    await live_with(watched, 1)
                    beside.append(await removal_ms(watched, engine.pid))
                with rollbook("register", "--url", llama.url, "--", *llama.command, etcd=cluster.endpoints) as sidecar:
                    await live_with(watched, 1)
                    launched.append(await removal_ms(watched, children(sidecar.pid)[0]))
            show("Engine killed, to gone from a watcher", statistics.median(beside), "ms", at_most(100))
            show("The same, for an engine that it launched", statistics.median(launched), "ms", at_most(100))
        async with stocked({}) as (cluster, etcd), watch(etcd) as watched:
            with Process(*llama.command), rollbook("register", "--url", llama.url, etcd=cluster.endpoints) as sidecar:
                await live_with(watched, 1)
                revision, cpu = cluster.revision(), cpu_seconds(sidecar.pid)
                await asyncio.sleep(IDLE_SECONDS)
                show("Idle CPU", (cpu_seconds(sidecar.pid) - cpu) / IDLE_SECONDS * 100, "% of a core", at_most(0.5))
                show("Idle memory", resident_mib(sidecar.pid), "MiB", at_most(55))
                show("Idle writes to etcd", cluster.revision() - revision, "", at_most(0))
    install_all(["vllm-0.36.0"])
    vllm = json.loads(subprocess.check_output(isolated(sys.executable, "-m", "bench.subjects.idle_vllm")))
    show(
        "An idle vLLM 0.36 under probes",
        vllm["probed"],
        "% of a core",
        at_most(2),
        within("no sidecar", 2),
        no_sidecar=vllm["alone"],
    )
    show("The lines that it logs for them", vllm["lines"], "a minute")
