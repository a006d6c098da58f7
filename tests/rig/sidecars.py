"""A sidecar inside the test's own process, which probes quickly."""

from contextlib import asynccontextmanager

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.discovery.sidecar import run_sidecar
from rollbook.discovery.sidecar.config import worker_spec

from .waiting import eventually


@asynccontextmanager
async def sidecar(etcd, url, **fields):
    """Gives the count of its signals."""
    stops = Latest(0)
    async with background() as tasks:
        tasks.start_soon(run_sidecar, etcd, [worker_spec({"url": url, "probe_interval": 0.02} | fields)], stops)
        yield stops


async def asked_again(engine, route, times=3):
    before = engine.asked[route]
    await eventually(lambda: engine.asked[route] >= before + times)
