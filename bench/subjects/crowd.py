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


async def main():
    logging.getLogger("rollbook").addFilter(troubles.append)  # Keeps each warning, and prints none.
    async with AsyncExitStack() as stack:
        members = []
        for number in range(count):
            if number % (count // connections) == 0:
                etcd = await stack.enter_async_context(connect())
            joining = (
                watch(etcd)
                if kind == "watchers"
                else register(etcd, "a.b.c", ModelCard(name="m"), url=f"http://n{number}")
            )
            members.append(await stack.enter_async_context(joining))
        report("ready")
        async for line in requests():
            for fleet in members if line else ():
                await fleet.wait_for(lambda snapshot, revision=int(line): snapshot.revision >= revision)
            report("answer", **{word: sum(word in each.msg for each in troubles) for word in ("lost", "reconnecting")})


asyncio.run(main())
