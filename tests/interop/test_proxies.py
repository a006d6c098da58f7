"""Real Prometheus and Traefik on the feeds."""

import asyncio
import json
import ssl
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, suppress

import aiohttp
import pytest
from aiohttp import web

from rollbook.discovery import ModelCard, register
from rollbook.discovery._support.http import serving_http
from rollbook.watchers import cordon, uncordon, watch
from rollbook.watchers.outputs.routes import route_prefix
from tests.rig.certificates import Authority
from tests.rig.llama import Llama, chat, is_whole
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


def start_traefik(address, serving, folder, env=None):
    flags = [
        f"--entrypoints.web.address={address}",
        f"--providers.http.endpoint=http://{serving.http}/feeds/traefik",
        "--providers.http.pollinterval=200ms",
        "--providers.providersthrottleduration=100ms",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
        "--accesslog.format=json",
    ]
    return Process(conda("traefik"), *flags, env=env, cwd=folder)


@asynccontextmanager
async def behind_traefik(cluster, etcd, url, folder, env=None):
    """A session whose paths lead through Traefik to one worker's `/v1/`."""
    address = f"127.0.0.1:{free_port()}"
    base = f"http://{address}{route_prefix(CARD.name)}/v1/"
    async with register(etcd, ENDPOINT, CARD, url=url), served(cluster.endpoints) as serving:
        with start_traefik(address, serving, folder, env):
            await eventually(lambda: get_json(f"{base}models"), timeout=60)
            async with aiohttp.ClientSession(base) as session:
                yield session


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
            traefik = stack.enter_context(start_traefik(address, serving, tmp_path))
            await settles_on({llama.url for llama in llamas})
            await cordon(etcd, llamas[0].url)
            await settles_on({llamas[1].url})
            await cordon(etcd, llamas[1].url, force=True)
            await settles_on(503)
            await uncordon(etcd, scope="default", hold="worker")
            hostile = ModelCard(name="x`) || PathPrefix(`/")
            async with register(etcd, ENDPOINT, hostile, url=llamas[0].url):
                await settles_on({llamas[0].url}, route_prefix(hostile.name).removeprefix("/models/"))
                await settles_on({llama.url for llama in llamas})
                assert await answered_by("other") == 404


async def test_traefik_loses_no_request_to_connections_that_llama_server_closes(cluster, etcd, model, tmp_path):
    llama, outcomes = Llama(model), Counter()

    async def chat_on(session):
        for stream in [True, True, True, False] * 30:
            async with session.post("chat/completions", json=chat(3, stream)) as response:
                whole = response.ok and (await is_whole(response) if stream else "usage" in await response.json())
                outcomes[response.status, whole] += 1

    with Process(*llama.command):
        await eventually(lambda: get_json(f"{llama.url}/health"), timeout=60)
        async with behind_traefik(cluster, etcd, llama.url, tmp_path) as session:
            await asyncio.gather(*(chat_on(session) for _ in range(4)))
    assert outcomes == {(200, True): 480}


async def test_traefik_passes_any_body_on_once_to_a_worker_with_a_private_authority(cluster, etcd, tmp_path):
    authority, tls = Authority(tmp_path), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*authority.issue("worker"))
    bodies, connections = [], set()

    async def answer(request):
        if request.method == "POST":
            bodies.append(await request.read())
            connections.add(request.transport)
        return web.json_response({"object": "list"})

    app = web.Application(client_max_size=8 << 20)
    app.router.add_route("*", "/v1/models", answer)
    sent, trust = [b"", b"1", b"{}", b"prompt " * 100_000], {"SSL_CERT_FILE": str(authority.cert)}
    async with (
        serving_http(app, "127.0.0.1:0", tls) as address,
        behind_traefik(cluster, etcd, f"https://{address}", tmp_path, trust) as session,
    ):
        for body in sent:
            async with session.post("models", data=body) as response:
                assert response.status == 200
    assert bodies == sent and len(connections) == len(sent)


async def test_traefik_cuts_no_stream_that_starts_at_once(cluster, etcd, tmp_path):
    outcomes = Counter()

    async def stream(request):
        await request.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(3):
            await response.write(b"data: token\n\n")
            await asyncio.sleep(0.002)  # The pace of an engine.
        return response

    async def listed(_):
        return web.json_response({"object": "list"})

    async def read_streams(session):
        for body in [b"{}", b"prompt " * 400] * 200:
            async with session.post("completions", data=body) as response:
                outcomes[(await response.read()).count(b"token")] += 1

    app = web.Application()
    app.add_routes([web.get("/v1/models", listed), web.post("/v1/completions", stream)])
    crowded = {"GOMAXPROCS": "16"}  # More threads than cores make the race likely.
    async with (
        serving_http(app, "127.0.0.1:0") as address,
        behind_traefik(cluster, etcd, f"http://{address}", tmp_path, crowded) as session,
    ):
        await asyncio.gather(*(read_streams(session) for _ in range(8)))
    assert outcomes == {3: 3200}
