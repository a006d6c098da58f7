"""Many pools, each on a connection of its own to etcd or to a relay."""

import asyncio
import logging
import sys

from protocol import report, requests

from rollbook.discovery import connect
from rollbook.watchers import connect_relay, watch
from rollbook.watchers.routing import pool

AT_ONCE = 25
count, kind, address, scope = int(sys.argv[1]), sys.argv[2], sys.argv[3], "".join(sys.argv[4:])


async def url_of(worker):
    return worker.url


async def route(fleets):
    opening = (connect_relay if kind == "relay" else connect)(address)
    async with opening as source, watch(source, scope) as fleet, pool(fleet, url_of):
        fleets.put_nowait(fleet)
        await asyncio.Future()


async def main():
    logging.disable(logging.WARNING)
    async with asyncio.TaskGroup() as tasks:
        opened, fleets = asyncio.Queue(), []
        while len(fleets) < count:
            batch = [tasks.create_task(route(opened)) for _ in range(min(AT_ONCE, count - len(fleets)))]
            fleets += [await opened.get() for _ in batch]
        async for _ in requests():
            for fleet in fleets:
                await fleet.wait_for(lambda snapshot: snapshot.workers)
            report("routing")
        raise SystemExit


asyncio.run(main())
