"""rollbook's watch, through the interface that the second argument names. A reader is woken by every change."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack

from protocol import report, requests

from rollbook.discovery import connect
from rollbook.watchers import Selector, connect_relay, sync, watch

size, interface, subscriptions = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])


def is_marked(marker):
    name = f"bench.backend.generate/{marker.rpartition('-')[2]}"
    return lambda snapshot: name in snapshot.workers


async def read_on(fleet):
    async for _ in fleet:
        pass


async def main():
    report("started")
    async with AsyncExitStack() as stack:
        source = await stack.enter_async_context(
            connect_relay(os.environ["RELAY"]) if interface == "relay" else connect()
        )
        fleet = await stack.enter_async_context(watch(source, "bench"))
        assert len(fleet.current.workers) == size
        report("synced")
        readers = []
        for number in range(1, subscriptions):
            where = Selector(model=f"model-{number}") if interface == "narrowed" else Selector()
            readers.append(asyncio.create_task(read_on(await stack.enter_async_context(watch(source, "bench", where)))))
        async for marker in requests():
            report("armed")
            await fleet.wait_for(is_marked(marker))
            report("seen")


def main_blocking():
    report("started")
    with sync.connect() as etcd, sync.watch(etcd, "bench") as fleet:
        report("synced")
        for marker in sys.stdin:
            report("armed")
            next(filter(is_marked(marker.strip()), fleet))
            report("seen")


main_blocking() if interface == "sync" else asyncio.run(main())
