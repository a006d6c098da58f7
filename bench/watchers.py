"""The four figures of a watcher, which runs in a process of its own."""

import asyncio
import json
import os
import statistics
import sys
import time
from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple

from tests.rig.dynamo import dynamo_env
from tests.rig.programs import ROOT, dynamo_python
from tests.rig.records import gone, write

from .fleets import FIRST_ID, card, worker

UPDATES, RATE = 150, 100
_markers = count(10**6)


class Figures(NamedTuple):
    first_ms: float
    visible_ms: float
    cpu_ms: float
    mib: float
    grown_mib: float


class Subject:
    def __init__(self, process):
        self.process = process

    async def tell(self, line):
        self.process.stdin.write(f"{line}\n".encode())

    async def event(self, name):
        event = json.loads(await asyncio.wait_for(self.process.stdout.readline(), 180))
        assert event["event"] == name, event
        return event


@asynccontextmanager
async def subject(script, *arguments, python=sys.executable, env=None):
    pipe = asyncio.subprocess.PIPE
    command = python, ROOT / "bench/subjects" / script, *map(str, arguments)
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=os.environ | (env or {}))
    try:
        yield Subject(process)
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


def watcher(kind, endpoints, size, subscriptions=1, relay=""):
    if kind == "dynamo":
        return subject("watch_dynamo.py", size, python=dynamo_python(), env=dynamo_env(endpoints) | {"DYN_LOG": "off"})
    script = "watch_floor.py" if kind == "floor" else "watch_rollbook.py"
    return subject(script, size, kind, subscriptions, env={"ETCD_ENDPOINTS": endpoints, "RELAY": relay})


async def at_a_steady_rate(etcd, updates, rate=RATE):
    started = time.monotonic()
    for number, update in enumerate(updates):
        await asyncio.sleep(started + number / rate - time.monotonic())
        await write(etcd, update)


async def until_seen(etcd, watching, meanwhile):
    """Arm the watcher, do something, then add a worker: its clocks at the start and on seeing that worker."""
    number = next(_markers)
    marker = f"marker-{FIRST_ID + number:x}"
    added = worker(number, runtime_data={"engine": marker})
    await watching.tell(marker)
    armed = await watching.event("armed")
    await meanwhile()
    sent = time.monotonic()
    await write(etcd, added)
    seen = await watching.event("seen")
    await write(etcd, gone(added))
    return armed, sent, seen


async def measure(kind, cluster, etcd, size, *, update=card, samples=5, **options):
    """One round, in a new process. `update(number, taints=...)` gives the records of a taint update."""
    async with watcher(kind, cluster.endpoints, size, **options) as watching:
        started, synced = await watching.event("started"), await watching.event("synced")
        salt = next(_markers)
        updates = [update(step * 7919 % size, taints=[f"step={salt}.{step}"]) for step in range(UPDATES)]
        armed, _, done = await until_seen(etcd, watching, lambda: at_a_steady_rate(etcd, updates))
        delays = []
        for _ in range(samples):
            _, sent, seen = await until_seen(etcd, watching, lambda: asyncio.sleep(0.05))
            delays.append(seen["at"] - sent)
    return Figures(
        first_ms=(synced["at"] - started["at"]) * 1e3,
        visible_ms=statistics.median(delays) * 1e3,
        cpu_ms=(done["cpu"] - armed["cpu"]) / (UPDATES + 1) * 1e3,
        mib=synced["mib"],
        grown_mib=synced["mib"] - started["mib"],
    )


async def compare(contestants, rounds=7):
    """The medians of each. They take turns, since a machine's speed drifts."""
    played = [{name: await play() for name, play in contestants.items()} for _ in range(rounds)]
    return {
        name: Figures(*map(statistics.median, zip(*(each[name] for each in played), strict=True)))
        for name in contestants
    }


async def first_snapshots(kinds, cluster, size, rounds):
    """The median milliseconds of each kind, in new processes that take turns."""

    async def play(kind):
        async with watcher(kind, cluster.endpoints, size) as watching:
            started, synced = await watching.event("started"), await watching.event("synced")
        return (synced["at"] - started["at"]) * 1e3

    played = [{kind: await play(kind) for kind in kinds} for _ in range(rounds)]
    return {kind: statistics.median(each[kind] for each in played) for kind in kinds}
