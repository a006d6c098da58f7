"""What a proxy that polls `serve` can rely on."""

import aiohttp
from anyio import to_thread

from rollbook.discovery import connect
from rollbook.watchers.serve import kept_feeds
from rollbook.watchers.sources.narrowed import Narrowed
from tests.rig.records import registered, worker, write
from tests.rig.serving import served
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually
from tests.rig.wire import Wire


async def get(serving, path):
    async with aiohttp.request("GET", f"http://{serving.http}/feeds/{path}") as response:
        return await response.json() if response.status == 200 else response.status


async def synced(serving):
    async def answers():
        return await get(serving, "snapshot") != 503

    await eventually(answers)


async def test_a_server_that_has_lost_etcd_unawares_gives_no_older_fleet(cluster, etcd):
    with Wire(cluster.endpoints) as wire:
        async with served(wire.address, timing=QUICK) as serving:
            await synced(serving)
            wire.freeze()
            await write(etcd, worker(1))
            assert await get(serving, "snapshot") == 503
            assert (await get(serving, "snapshot?allow_stale=true"))["workers"] == []


async def test_a_server_that_starts_in_an_outage_gives_traefik_no_empty_fleet(cluster, caplog):
    cluster.wipe()
    async with served(cluster.endpoints) as serving:
        await eventually(lambda: "waiting for etcd" in caplog.text)
        await to_thread.run_sync(cluster.start)
        await synced(serving)
        assert await get(serving, "traefik") == 503
        async with connect(cluster.endpoints) as etcd, registered(etcd):
            assert "worker-1" in str(await get(serving, "traefik"))


async def test_a_route_outlasts_its_last_worker_and_no_parameter_is_ignored(cluster, etcd):
    async with served(cluster.endpoints) as serving:
        await synced(serving)
        async with registered(etcd):
            assert "worker-1" in str(await get(serving, "traefik"))
        services = (await get(serving, "traefik?scope=prod"))["http"]["services"].values()
        assert [each["loadBalancer"]["servers"] for each in services if "loadBalancer" in each] == [[]]
        assert await get(serving, "traefik?scope=test") == await get(serving, "traefik?model=other") == {}
        ignored = "prefer=a:1", "scope=a&scope=b", "role=prefill", "allow_stale=maybe"
        assert [await get(serving, f"traefik?{query}") for query in ignored] == [400] * 4


async def test_a_large_view_is_kept_between_polls_and_dropped_after_the_last(cluster, etcd, monkeypatch):
    def noting(narrowed, *arguments):
        make(narrowed, *arguments)
        views.append(narrowed.view)

    async def poll():
        return len((await get(serving, "snapshot?scope=prod"))["workers"])

    make, views = Narrowed.__init__, []
    monkeypatch.setattr(Narrowed, "__init__", noting)
    monkeypatch.setattr(kept_feeds, "_LEAST_WORKERS", 1)
    async with served(cluster.endpoints) as serving:
        await synced(serving)
        for number in 1, 2:
            await write(etcd, worker(number))
            assert (await poll(), len(views)) == (number, 1)
        monkeypatch.setattr(kept_feeds, "_KEPT_FOR", 0)
        await poll()
        await eventually(lambda: views[0].current.status == "closed")
        assert (await poll(), len(views)) == (2, 2)
