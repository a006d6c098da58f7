"""The events behind the page."""

import json
from contextlib import AsyncExitStack

import aiohttp

from rollbook.watchers import connect_relay, watch
from rollbook.watchers.serve import page
from tests.rig.records import name, worker, write
from tests.rig.serving import served


async def test_many_pages_share_the_work_of_one(cluster, etcd, monkeypatch):
    async def next_entries(response):
        while not (line := await response.content.readline()).strip() or b"entries" not in line:
            pass
        return list(json.loads(line.removeprefix(b"data: "))["entries"])

    judged, models = [], page.models
    monkeypatch.setattr(page, "models", lambda snapshot: judged.append(snapshot) or models(snapshot))
    await write(etcd, worker(1))
    async with served(cluster.endpoints) as serving, aiohttp.ClientSession() as session, AsyncExitStack() as stack:
        async with connect_relay(serving.grpc) as relay, watch(relay):
            pages = [await stack.enter_async_context(session.get(f"http://{serving.http}/events")) for _ in range(5)]
        assert [await next_entries(each) for each in pages] == [[name(1)]] * 5
        await write(etcd, worker(2))
        assert [await next_entries(each) for each in pages] == [[name(2)]] * 5
    assert len(judged) == 2
