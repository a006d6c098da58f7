"""From a put in etcd to the ACK of every xDS client"""

import asyncio
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import grpc

from rollbook.discovery._support.tasks import background
from rollbook.watchers.outputs.xds.resources import ENDPOINTS
from tests.rig import records
from tests.rig.processes import cpu_seconds
from tests.rig.processes import run as run_command
from tests.rig.xds import StandIn, running_envoy

from .fleets import ENDPOINT, FIRST_ID, fleet, stocked, worker
from .relay import serving
from .report import at_most, show
from .watchers import subject

CHANGES = 30


def engines(size, models):
    """On addresses of loopback. No request is sent to them."""

    def make(number):
        url = f"http://127.1.{number // 250}.{number % 250 + 1}:8000"
        return worker(number, transport={"http": url}, model=f"model-{number % models}")

    # The one that is cordoned has a lifecycle, or `serve` would take it for Dynamo's and rewrite its records.
    return fleet(size, make) | records.lifecycle(FIRST_ID, ENDPOINT)


async def keep_acking(client):
    while True:
        await client.ask(ENDPOINTS, response_nonce=(await client.call.read()).nonce)


async def measure(size, models, stand_ins=0, arguments=(), unknown_fields="reject"):
    """The median milliseconds to the last ACK, and for a change the CPU milliseconds of `serve` and of Envoy."""
    async with stocked(engines(size, models)) as (cluster, etcd), AsyncExitStack() as stack:
        server = await stack.enter_async_context(subject("xds_serve.py", cluster.endpoints, 1 + stand_ins))
        relay = (await server.event("listening"))["address"]
        await run_command(
            "wait", "--relay", relay, "-w", "model=model-0", env={"ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS": "60"}
        )
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gateway = await stack.enter_async_context(
            running_envoy(relay, folder, *arguments, unknown_fields=unknown_fields)
        )
        options = [("grpc.use_local_subchannel_pool", 1)]
        channels = [
            await stack.enter_async_context(grpc.aio.insecure_channel(relay, options)) for _ in range(stand_ins)
        ]
        tasks = await stack.enter_async_context(background())
        for channel in channels:
            tasks.start_soon(keep_acking, await StandIn(channel).start())
        await server.event("acked")
        await gateway.lists(*(f"model-{number}" for number in range(models)))
        pids, times = (server.process.pid, gateway.process.pid), []
        before = list(map(cpu_seconds, pids))
        for step in range(CHANGES):
            await asyncio.sleep(0.1)
            started = time.monotonic()
            await records.write(etcd, records.mark(FIRST_ID, ENDPOINT, cordoned=not step % 2))
            times.append(((await server.event("acked"))["at"] - started) * 1e3)
        spent = ((cpu_seconds(pid) - then) / CHANGES * 1e3 for pid, then in zip(pids, before, strict=True))
        return statistics.median(times), *spent


async def first_sync(size, models):
    """Milliseconds from the start of an Envoy until it lists every model: the first on a server, and a second."""
    async with (
        stocked(engines(size, models)) as (cluster, _),
        serving(cluster) as (relay, _),
        AsyncExitStack() as stack,
    ):
        folder, times = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for _ in range(2):
            gateway = await stack.enter_async_context(running_envoy(relay, folder))
            started = time.monotonic()
            await gateway.lists(*(f"model-{number}" for number in range(models)))
            times.append((time.monotonic() - started) * 1e3)
        return times


async def run():
    for name, shape, goals in (
        ("2,000 endpoints, one Envoy", (2000, 1), [at_most(15)]),
        ("2,000 endpoints, one Envoy without sessions", (2000, 1, 0, ["--session-header", ""]), [at_most(15)]),
        ("2,000 endpoints, one Envoy that ignores unknown fields", (2000, 1, 0, (), "ignore"), []),
        ("2,000 endpoints, one Envoy and 49 stand-ins", (2000, 1, 49), []),
        ("200 workers in 2 models, one Envoy", (200, 2), []),
        ("20,000 workers in 200 models, one Envoy", (20_000, 200), [at_most(15)]),
    ):
        taken, ours, envoys = await measure(*shape)
        show(f"{name}: put to ACK", taken, "ms", *goals)
        show(f"{name}: CPU of `serve`", ours, "ms", Envoy=envoys)
    for name, models in ("one model", 1), ("200 models", 200):
        first, second = await first_sync(20_000, models)
        show(f"20,000 workers in {name}: from Envoy's start until it serves", first, "ms", a_second_Envoy=second)
