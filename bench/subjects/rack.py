"""A rack of idle workers that answer drains, and one more outside it, so that their model keeps its budget."""

import asyncio
import sys

from protocol import report, requests

from rollbook.discovery import ModelCard, connect, register

count, endpoint, address = int(sys.argv[1]), sys.argv[2], sys.argv[3]


def is_cordoned(me):
    return me.mark and me.mark.cordoned


async def work(etcd, number, registered):
    options = {"id": number, "url": f"http://live-{number}:8000", "labels": {"rack": "r7" if number else "r8"}}
    async with register(etcd, endpoint, ModelCard(name="live"), ttl=60, **options) as me:
        await me.update(counts_requests=True)
        registered.put_nowait(me)
        while True:
            await me.wait_for(is_cordoned)
            await me.update(in_flight=0)
            await me.wait_for(lambda me: not is_cordoned(me))


async def main():
    async with connect(address) as etcd, asyncio.TaskGroup() as tasks:
        registered = asyncio.Queue()
        for number in range(count + 1):
            tasks.create_task(work(etcd, number, registered))
        everyone = [await registered.get() for _ in range(count + 1)]
        report("registered")
        async for _ in requests():
            for me in everyone:
                await me.wait_for(lambda me: not is_cordoned(me))
            report("serving")
        raise SystemExit


asyncio.run(main())
