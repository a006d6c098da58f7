"""Real Prometheus and Traefik on the feeds."""

import json
from contextlib import ExitStack, suppress

import aiohttp
import pytest

from rollbook.discovery import ModelCard, register
from rollbook.watchers import cordon, uncordon, watch
from rollbook.watchers.outputs.traefik import route_prefix
from tests.rig.llama import Llama, chat
from tests.rig.ports import free_port
from tests.rig.processes import Process, rollbook
from tests.rig.programs import conda
from tests.rig.records import CARD, ENDPOINT
from tests.rig.serving import served
from tests.rig.standins import Vllm
from tests.rig.waiting import eventually, live_with

pytestmark = pytest.mark.interop


async def get_json(url):
    with suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", url, raise_for_status=True) as response:
            return await response.json()
    return None


async def test_prometheus_finds_and_drops_targets(cluster, etcd, tmp_path):
    address = f"127.0.0.1:{free_port()}"

    async def has_targets(*expected):
        async def matches():
            found = await get_json(f"http://{address}/api/v1/targets")
            targets = found and [
                (each["labels"]["rollbook_worker"], each["health"]) for each in found["data"]["activeTargets"]
            ]
            return targets == list(expected)

        await eventually(matches, timeout=60)

    async with served(cluster.endpoints) as serving, Vllm().listening() as engine:
        feed = {"url": f"http://{serving.http}/feeds/prometheus?scope=prod", "refresh_interval": "1s"}
        job = {"job_name": "engines", "scrape_interval": "1s", "http_sd_configs": [feed]}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        with Process(conda("prometheus"), f"--web.listen-address={address}", cwd=tmp_path):
            async with register(etcd, ENDPOINT, CARD, url=engine.url, labels={"k8s.io/zone": 'a"\n'}) as me:
                await has_targets((me.name, "up"))
            await has_targets()


async def test_traefik_routes_chats_and_follows_a_cordon(cluster, etcd, model, tmp_path):
    llamas = [Llama(model, "--alias", "Org/tiny-1.0"), Llama(model, "--alias", "Org/tiny-1.0")]
    address = f"127.0.0.1:{free_port()}"

    async def answered_by(model_path="Org/tiny-1.0"):
        """The servers that answer six chats, by the access log."""
        before = len(traefik.out)
        with suppress(aiohttp.ClientConnectionError):
            for _ in range(6):
                url = f"http://{address}/models/{model_path}/v1/chat/completions"
                async with aiohttp.request("POST", url, json=chat(3, stream=False)) as response:
                    if response.status != 200:
                        return response.status
                    assert (await response.json())["usage"]["completion_tokens"] == 3
            await eventually(lambda: traefik.out[before:].count('"ServiceURL"') >= 6)
            return {llama.url for llama in llamas if llama.url in traefik.out[before:]}
        return None

    async def settles_on(expected, *path):
        async def matches():
            return await answered_by(*path) == expected

        await eventually(matches, timeout=60)

    with ExitStack() as stack:
        for llama in llamas:
            stack.enter_context(rollbook("register", "--url", llama.url, "--", *llama.command, etcd=cluster.endpoints))
        async with served(cluster.endpoints) as serving, watch(etcd) as fleet:
            await live_with(fleet, 2)
            flags = [
                f"--entrypoints.web.address={address}",
                f"--providers.http.endpoint=http://{serving.http}/feeds/traefik",
                "--providers.http.pollinterval=200ms",
                "--providers.providersthrottleduration=100ms",
                "--global.checknewversion=false",
                "--global.sendanonymoususage=false",
                "--accesslog.format=json",
            ]
            traefik = stack.enter_context(Process(conda("traefik"), *flags, cwd=tmp_path))
            await settles_on({llama.url for llama in llamas})
            await cordon(etcd, llamas[0].url)
            await settles_on({llamas[1].url})
            await cordon(etcd, llamas[1].url, force=True)
            await settles_on(404)
            await uncordon(etcd, scope="default")
            hostile = ModelCard(name="x`) || PathPrefix(`/")
            async with register(etcd, ENDPOINT, hostile, url=llamas[0].url):
                await settles_on({llamas[0].url}, route_prefix(hostile.name).removeprefix("/models/"))
                await settles_on({llama.url for llama in llamas})
                assert await answered_by("other") == 404
