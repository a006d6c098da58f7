"""Prints the milliseconds from `connect` to a first snapshot, its status, and its number of workers."""

import asyncio
import time

from rollbook.discovery import connect
from rollbook.watchers import watch


async def main():
    started = time.perf_counter()
    async with connect() as etcd, watch(etcd) as fleet:
        print((time.perf_counter() - started) * 1e3, fleet.current.status, len(fleet.current.workers))


asyncio.run(main())
