"""Drains that a test can watch, and workers that count for them."""

from contextlib import asynccontextmanager

from rollbook.discovery._support.tasks import background
from rollbook.watchers import drain

from .records import registered
from .waiting import eventually


class Drain:
    def __init__(self):
        self.seen, self.result = [], None

    async def waits_for(self, text):
        await eventually(lambda: self.result or (self.seen and text in " ".join(self.seen[-1].waiting_for)))
        assert self.result is None, self.result
        return self.seen[-1]

    async def ends(self):
        (only,) = await eventually(lambda: self.result)
        return only


@asynccontextmanager
async def draining(etcd, worker, **options):
    watched = Drain()

    async def run():
        watched.result = await drain(etcd, worker, progress=watched.seen.append, **{"force": True} | options)

    async with background() as tasks:
        tasks.start_soon(run)
        yield watched


@asynccontextmanager
async def idle_worker(etcd, number=1, **options):
    """It reports no request whenever it is cordoned."""

    async def count():
        while True:
            await me.wait_for(lambda me: me.mark and me.mark.cordoned)
            await me.update(in_flight=0)
            await me.wait_for(lambda me: not (me.mark and me.mark.cordoned))

    async with registered(etcd, number, **options) as me, background() as tasks:
        await me.update(counts_requests=True)
        tasks.start_soon(count)
        yield me
