"""A service's healthy instances, by Consul's blocking queries. It parses the list, and not the cards in it."""

import asyncio
import sys

import aiohttp
import msgspec
from protocol import report, requests


class Service(msgspec.Struct, rename="pascal", gc=False):
    id: str = msgspec.field(name="ID")
    address: str
    port: int
    meta: dict[str, str]


class Entry(msgspec.Struct, rename="pascal", gc=False):
    service: Service


async def main(url, size):
    async def query(index):
        async with session.get("/v1/health/service/generate", params={"passing": "1", "index": index}) as response:
            services = {each.service.id: each.service for each in decode(await response.read())}
            return services, response.headers["X-Consul-Index"]

    decode = msgspec.json.Decoder(list[Entry]).decode
    report("started")
    # On loopback, gzip would only cost both sides time.
    async with aiohttp.ClientSession(url, headers={"Accept-Encoding": "identity"}, raise_for_status=True) as session:
        services, index = await query(0)
        assert len(services) == size
        report("synced")
        async for marker in requests():
            report("armed")
            while marker.rpartition("-")[2] not in services:
                services, index = await query(index)
            report("seen")


asyncio.run(main(sys.argv[1], int(sys.argv[2])))
