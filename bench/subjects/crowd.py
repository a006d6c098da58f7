"""Many registrations or many watchers, over a given number of connections."""

import asyncio
import logging
import sys
from contextlib import AsyncExitStack

from protocol import report, requests

from rollbook.discovery import ModelCard, connect, register
from rollbook.watchers import watch

kind, count, connections = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
troubles = []


async def stay_registered(etcd, number, is_registered):
    async with register(etcd, "a.b.c", ModelCard(name="m"), url=f"http://n{number}"):
        is_registered.set()
        await asyncio.Event().wait()


async def main():
    logging.getLogger("rollbook").addFilter(troubles.append)  # Keeps each warning, and prints none.
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        fleets, share = [], count // connections
        for first in range(0, count, share):
            etcd = await stack.enter_async_context(connect())
            if kind == "watchers":
                fleets += [await stack.enter_async_context(watch(etcd)) for _ in range(share)]
                continue
            # Together, as a sidecar starts its workers.
            registered = {number: asyncio.Event() for number in range(first, first + share)}
            for number, event in registered.items():
                tasks.create_task(stay_registered(etcd, number, event))
            for event in registered.values():
                await event.wait()
        report("ready")
        async for line in requests():
            for fleet in fleets:
                await fleet.wait_for(lambda snapshot, revision=int(line): snapshot.revision >= revision)
            report("answer", **{word: sum(word in each.msg for each in troubles) for word in ("lost", "reconnecting")})


asyncio.run(main())
