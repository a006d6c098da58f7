"""`/metrics`, and the commands that ask a server what it remembers."""

import json
import time

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollbook.discovery.format.frontends import Frontend, FrontendRecord
from rollbook.discovery.format.records import own_record
from rollbook.watchers.serve import Access, metrics
from tests.rig.ports import free_port
from tests.rig.processes import rollbook, run
from tests.rig.records import gone, lifecycle, manifest, mark, name, worker, workers, write
from tests.rig.serving import served
from tests.rig.waiting import eventually

CONTROL = "c" * 16


async def scraped(serving, condition):
    """Each value by its name and its labels' values, in the order of the labels' names."""

    async def scrape():
        async with aiohttp.request("GET", f"http://{serving.http}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = (each for family in families for each in family.samples)
        found = {(s.name.removeprefix("rollbook_"), *(s.labels[k] for k in sorted(s.labels))): s.value for s in samples}
        return condition(found) and found

    return await eventually(scrape)


def crashed(number, model="llama", crashes=1):
    words = {"exit_status": 3, "time": time.time(), "model": model, "url": "http://n:1", "crashes": crashes}
    return lifecycle(number, state="gone", last_words=words)


async def test_each_model_and_role_keeps_its_series(cluster, etcd, monkeypatch):
    llama, since = ("llama", "prod", "aggregated"), time.time() - 60
    pair = {
        key: value
        for rank in (0, 1)
        for key, value in lifecycle(rank, group={"name": "g", "rank": rank, "size": 2}).items()
    }
    behind = own_record(FrontendRecord(format=1, frontends=(Frontend(id="a", kind="pool", host="gw", applied=1),)))
    await write(
        etcd, workers(range(4), max_num_seqs=8) | pair | manifest(min_ready=3) | manifest("parked", min_ready=0)
    )
    await write(etcd, worker(7, model="other") | mark(3, cordoned=True, since=since) | {b"v1/frontends/*/a": behind})
    async with served(cluster.endpoints) as serving:
        now = await scraped(serving, lambda now: now["synced",])
        assert [now[each, *llama] for each in ("model_ready_workers", "model_min_ready_workers")] == [2, 3]
        assert (
            now["model_capacity_seqs", *llama] == 24 and now["model_ready_workers", "parked", "prod", "aggregated"] == 0
        )
        assert now["worker_cordon_timestamp_seconds", "llama", "prod", name(3)] == since
        assert now["frontend_lag_seconds", "gw", "pool", ""] >= 60 and now["frontends", "serve"] == 1

        await write(etcd, gone(worker(7)))
        now = await scraped(serving, lambda now: not now["model_ready", "other", "prod"])
        assert now["model_ready_workers", "other", "prod", "aggregated"] == 0
        for crashes in (1, 2):
            await write(etcd, crashed(7, "other", crashes))
            now = await scraped(
                serving, lambda now, n=crashes: now["worker_recent_falls", "other", "prod", name(7)] > n
            )
        assert ("model_cause_info", "3", "other", "prod", "gone", "http://n:1", name(7)) in now

        monkeypatch.setattr(metrics, "MOST_MODELS", 2)
        await write(etcd, worker(8, model="a"))
        now = await scraped(serving, lambda now: now["models_omitted",] == 2)
        assert {key[1] for key in now if key[0] == "model_ready"} == {"llama", "other"}


@pytest.mark.slow
async def test_models_check_and_prune(cluster, etcd):
    async def models(*arguments, status=0, **env):
        return await run("models", *arguments, etcd=cluster.endpoints, env=env, status=status)

    assert "there is no model" in (await models("--check", status=1)).err
    await write(etcd, worker(1) | worker(2, model="other") | manifest("parked", min_ready=0))
    async with served(cluster.endpoints, access=Access(control_token=CONTROL)) as serving:
        relay = "--relay", serving.grpc
        assert (await models(*relay, "--check", "--json")).json["models"][0]["roles"] == {"aggregated": 1}
        await write(etcd, gone(worker(2)))
        await models("--check")
        await write(etcd, crashed(3, "third"))
        assert "exit status 3" in (await models("--check", status=1)).out
        assert "minimum: other, third" in (await models(*relay, "--check", status=1)).err
        assert "control token" in (await models(*relay, "--prune", status=3)).err
        assert "2 pruned" in (await models(*relay, "--prune", ROLLBOOK_CONTROL_TOKEN=CONTROL)).out
        await models(*relay, "--check")
        await write(etcd, manifest(min_ready=2))
        await models("--check", status=1)
        cluster.kill()
        await scraped(serving, lambda now: not (now["live",] or now["frontends_known",]))
        await models(*relay, "--check", status=5)


@pytest.mark.slow
async def test_a_follower_says_when_it_has_lost_its_server(cluster, etcd):
    address = f"127.0.0.1:{free_port()}"
    assert "refused" in (await run("events", "--relay", address, status=3)).err
    assert "give an age" in (await run("events", "--since", "yesterday", status=2)).err
    with rollbook("serve", "--grpc", address, etcd=cluster.endpoints) as server:
        await run("ls", "--relay", address, env={"ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS": "30"})
        with rollbook("events", "-f", "--json", "--model", "llama", "--relay", address) as follower:
            await follower.says("the log begins")
            await write(etcd, worker(1) | worker(2, model="other"))
            await follower.says(name(1))
            assert name(2) in (await run("events", "--worker", "2", "--since", "1h", "--relay", address)).out
            assert name(2) not in (await run("events", "--until", "2020-01-02 03:00", "--relay", address)).out
            server.kill()
            await follower.says("a gap begins")
            async with served(cluster.endpoints, address):
                await follower.says("another log")
                await write(etcd, worker(3))
                await follower.says(name(3))
            joins = [each["worker"] for each in map(json.loads, follower.out.splitlines()) if each["kind"] == "join"]
            assert joins == [name(1), name(3)]
