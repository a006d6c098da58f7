"""Pools on a fleet in memory."""

from contextlib import asynccontextmanager

import anyio

from rollbook.watchers import watch
from rollbook.watchers.routing import pool

from .waiting import PATIENCE


async def url_of(worker):
    return worker.url


async def all_made(fleet, workers):
    with anyio.fail_after(PATIENCE):
        while len(workers.clients) < len(fleet.current.workers):
            await anyio.sleep(0)


@asynccontextmanager
async def pooled(fleet, factory=url_of, **options):
    async with watch(fleet) as watched, pool(watched, factory, **{"close_timeout": 0} | options) as workers:
        await all_made(fleet, workers)
        yield workers
