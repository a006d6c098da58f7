"""A pool on etcd and one on a relay, which take tickets all the time."""

import logging
import sys
from contextlib import suppress

import anyio

from rollbook.discovery import RollbookError, connect
from rollbook.watchers import connect_relay, watch
from rollbook.watchers.routing import pool


async def url_of(worker):
    return worker.url


async def keep_sending(connection, task_status):
    async with connection as source, watch(source) as fleet, pool(fleet, url_of) as workers:
        task_status.started()
        while True:
            with suppress(RollbookError):
                async with workers.acquire(timeout=1):
                    await anyio.sleep(0.02)
            await anyio.sleep(0.01)


async def main():
    async with anyio.create_task_group() as tasks:
        await tasks.start(keep_sending, connect())
        await tasks.start(keep_sending, connect_relay(sys.argv[1]))
        print("routing", flush=True)


logging.disable(logging.WARNING)
anyio.run(main)
