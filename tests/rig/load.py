"""Steady streaming load on a gateway."""

import time
from collections import Counter
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp

from rollbook.discovery._support.tasks import task_group

from .llama import is_whole
from .waiting import eventually


class Failure(NamedTuple):
    worker: str | None
    error: str
    sent: float


class Load:
    def __init__(self):
        self.served, self.failed, self.running = Counter(), [], True

    async def keep_asking(self, session, url, body):
        while self.running:
            worker, sent = None, time.monotonic()
            try:
                async with session.post(url, json=body) as response:
                    worker = response.headers.get("X-Worker")
                    assert response.status == 200, await response.text()
                    assert await is_whole(response)
                self.served[worker] += 1
            except (aiohttp.ClientError, AssertionError) as error:
                self.failed.append(Failure(worker, repr(error), sent))

    async def reaches(self, workers, times=1):
        """Until this many workers have each served this many more requests."""
        before = self.served.copy()
        await eventually(lambda: sum(n >= times for n in (self.served - before).values()) >= workers, timeout=120)


@asynccontextmanager
async def under_load(address, body, clients=6):
    load = Load()
    async with aiohttp.ClientSession() as session, task_group() as tasks:
        for _ in range(clients):
            tasks.start_soon(load.keep_asking, session, f"http://{address}/v1/chat/completions", body)
        yield load
        load.running = False
