"""Requests as a gateway sends them: through a pool, so that it shows when rollbook ends one."""

import json
from contextlib import asynccontextmanager

import aiohttp
import anyio

from rollbook.discovery import connect
from rollbook.discovery._support.secrets import bearer
from rollbook.discovery._support.tasks import background
from rollbook.watchers import watch
from rollbook.watchers.routing import WorkerLost, pool
from tests.rig.waiting import PATIENCE


class Request:
    def __init__(self):
        self.sent, self.streaming, self.ended = anyio.Event(), anyio.Event(), anyio.Event()
        self.scope = anyio.CancelScope()
        self.outcome = None
        """`whole`, `cut` by the engine, or `cancelled` by the pool."""

    async def result(self):
        with anyio.fail_after(4 * PATIENCE):
            await self.ended.wait()
        return self.outcome


class Traffic:
    def __init__(self, etcd, fleet, workers, session, tasks):
        self.etcd, self.fleet, self.session = etcd, fleet, session
        self._workers, self._tasks = workers, tasks

    async def send(self, body, until="streaming"):
        self._tasks.start_soon(self._run, request := Request(), body)
        with anyio.fail_after(2 * PATIENCE):
            await getattr(request, until).wait()
        return request

    async def post(self, url, body=None, key=None):
        async with self.session.post(url, json=body, headers=bearer(key)) as response:
            assert response.status == 200, await response.text()

    async def _run(self, request, body):
        try:
            with request.scope:
                async with self._workers.acquire(timeout=PATIENCE) as ticket:
                    request.sent.set()
                    async with self.session.post(f"{ticket.worker.url}/v1/completions", json=body) as response:
                        events = []
                        async for line in response.content:
                            if line.startswith(b"data: {"):
                                events.append(json.loads(line[6:]))
                                request.streaming.set()
                        reasons = [choice.get("finish_reason") for each in events for choice in each.get("choices", ())]
                        request.outcome = "whole" if "length" in reasons else "cut"
        except WorkerLost:
            request.outcome = "cancelled"
        except aiohttp.ClientError:
            request.outcome = "cut"
        request.ended.set()


@asynccontextmanager
async def traffic(endpoints, scope="default"):
    async def nothing(_):
        return None

    connector = aiohttp.TCPConnector(force_close=True)
    async with connect(endpoints) as etcd, watch(etcd, scope) as fleet, pool(fleet, nothing) as workers:
        async with aiohttp.ClientSession(connector=connector) as session, background() as tasks:
            yield Traffic(etcd, fleet, workers, session, tasks)
