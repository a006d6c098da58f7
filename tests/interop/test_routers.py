"""Real nginx, HAProxy, Traefik, sglang-router and vllm-router, each driven as the manual says."""

import asyncio
import re
import signal
import ssl
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from rollbook.discovery import ModelCard, RuntimeConfig, register
from rollbook.discovery._support.http import serving_http
from rollbook.discovery._support.tasks import task_group
from rollbook.discovery.format.cards import DisaggregatedEndpoint
from rollbook.watchers import cordon, frontends, watch
from rollbook.watchers.outputs.routes import route_prefix
from tests.interop.test_proxies import start_traefik
from tests.rig.certificates import Authority
from tests.rig.draining import draining
from tests.rig.isolation import on_loopback_only
from tests.rig.llama import Llama, chat
from tests.rig.ports import free_port
from tests.rig.processes import rollbook, run
from tests.rig.programs import ROOT, conda
from tests.rig.records import CARD, ENDPOINT, manifest, write
from tests.rig.rollouts import losing_nothing, restart_all
from tests.rig.routers import Proxy, Router, fetch_all
from tests.rig.serving import served
from tests.rig.standins import SGLang, StandIn
from tests.rig.waiting import eventually, live_with, status_of

pytestmark = [pytest.mark.interop, pytest.mark.timeout(600)]
isolated = on_loopback_only(fetch_all, *(partial(conda, each) for each in ("etcd", "llama-server", "traefik")))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


async def proxied(kind, cluster, stack, folder, env=None, **options):
    proxy = Proxy(kind, folder, **options)
    proxy.writer = stack.enter_context(rollbook("watch", *proxy.watch, etcd=cluster.endpoints))
    return await proxy.started(stack, env)


def pushing(router, cluster, folder, *arguments, env=None):
    env = {"XDG_STATE_HOME": str(folder)} | (env or {})
    return rollbook("push", "--to", router.url, *arguments, etcd=cluster.endpoints, env=env)


async def have_confirmed(etcd, count):
    async def check():
        return sum(each.kind == "router" and each.applied > 0 for each, _ in await frontends(etcd)) == count

    await eventually(check)


async def let_go(watched):
    """These workers count no requests, so a drain ends when the frontends have let go."""
    assert (await watched.ends()).frontends_let_go


@asynccontextmanager
async def echoing(etcd, card=CARD, tls=None, host="127.0.0.1", **options):
    """A registered server that tells its own URL, and what it was sent."""

    async def answer(request):
        return web.json_response([url, request.raw_path, len(await request.read())])

    app = web.Application(client_max_size=64 << 20)
    app.router.add_route("*", "/{path:(?s:.*)}", answer)
    async with serving_http(app, "127.0.0.1:0", tls) as address:
        url = f"http{'s' * bool(tls)}://{host}:{address.partition(':')[2]}"
        async with register(etcd, ENDPOINT, card, url=url, **options):
            yield url


async def echo(address, path, body=b"{}"):
    async with aiohttp.request("POST", URL(f"http://{address}{path}", encoded=True), data=body) as response:
        return await response.json() if response.status == 200 else response.status


@isolated
async def test_a_rolling_restart_fails_no_request_through_any_router(cluster, etcd, model, stack, tmp_path):
    llamas = [Llama(model, "--metrics") for _ in range(2)]
    for llama in llamas:
        stack.enter_context(rollbook("register", "--url", llama.url, "--", *llama.command, etcd=cluster.endpoints))
    async with watch(etcd) as fleet:
        await live_with(fleet, len(llamas))
        addresses = {}
        for kind in ("nginx", "haproxy"):
            addresses[kind] = f"{(await proxied(kind, cluster, stack, tmp_path)).address}/models/tiny"
        for kind in ("sglang", "vllm"):
            router = await Router(kind).started(stack)
            stack.enter_context(pushing(router, cluster, tmp_path))
            await router.lists(*(llama.url for llama in llamas))
            addresses[kind] = router.address
        await have_confirmed(etcd, len(addresses))
        async with losing_nothing(addresses, chat(150), clients=2):
            await restart_all(cluster, fleet, timeout=100)


@isolated
async def test_proxies_meet_a_split_keep_names_as_text_and_tell_503_from_404(cluster, etcd, stack, tmp_path):
    hostile = ["a b\";}#$x\\'{{`", "llama/v1", "模型", "-", "模" * 80]
    await write(etcd, manifest(splits=[{"where": ["label=version=v2"], "percent": 10}]) | manifest("parked"))
    async with served(cluster.endpoints) as serving, AsyncExitStack() as workers:

        def start(*card, **options):
            return workers.enter_async_context(echoing(etcd, *card, **options))

        canary, light, heavy = (
            await start(labels={"version": "v2"}),
            await start(host="localhost"),
            await start(weight=2),
        )
        odd = await start(ModelCard(name="odd"), adapters=set(hostile))
        await start(ModelCard(name="unready", worker_type="decode", needs=[["prefill"]]))
        proxies = [await proxied(kind, cluster, stack, tmp_path) for kind in ("nginx", "haproxy")]
        stack.enter_context(start_traefik(traefik := f"127.0.0.1:{free_port()}", serving, tmp_path))

        async def routes(address):
            return await status_of(f"http://{address}/models/llama/v1/models") == 200

        await eventually(partial(routes, traefik))
        await have_confirmed(etcd, 2)
        for address in (*(each.address for each in proxies), traefik):
            served_by = Counter([(await echo(address, "/models/llama/v1/completions"))[0] for _ in range(300)])
            assert served_by == pytest.approx({canary: 30, light: 90, heavy: 180}, abs=3), address
            for name in hostile[:-1]:
                assert await echo(address, f"{route_prefix(name)}/v1/x?a=%20b") == [odd, "/v1/x?a=%20b", 2]
            assert await echo(address, "/models/odd/v1/a%0d%0ab%3f") in (
                [odd, f"/v1/a{each}", 2] for each in ("%0d%0ab%3f", "%0D%0Ab%3F")
            )
            assert (await echo(address, "/models/llama/v1/x", b"x" * (1 << 20) * 3))[2] == 3 << 20
            paths = "parked/v1/x", "unready/v1/x", "other/v1/x", "llama/sleep"
            assert [await echo(address, f"/models/{each}") for each in paths] == [503, 503, 404, 404]
            assert await echo(address, "/models/llama/v1/../sleep") in (400, 404)
        for proxy in proxies:
            for path in "..", "load_lora_adapter", "%75nload_lora_adapter/":
                assert await echo(proxy.address, f"/models/llama/v1/{path}") in (400, 404)
        assert all("its route is longer than" in each.writer.err for each in proxies)


@isolated
async def test_a_proxy_has_let_go_only_when_it_has_loaded_the_file_also_for_slow_requests(
    cluster, etcd, stack, tmp_path
):
    """One request is slow with its headers, and for nginx another with its body."""
    request = b"POST /models/llama/v1/x HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}"
    async with echoing(etcd) as leaving:
        proxies = [await proxied(kind, cluster, stack, tmp_path, reload="true") for kind in ("nginx", "haproxy")]
        await have_confirmed(etcd, 2)
        slow = []
        for proxy, sent in (proxies[0], 10), (proxies[0], len(request) - 1), (proxies[1], 10):
            reader, writer = await asyncio.open_connection(*proxy.address.split(":"))
            writer.write(request[:sent])
            slow.append((reader, writer, request[sent:]))
        async with echoing(etcd) as staying, draining(etcd, leaving) as watched:
            for proxy in proxies:
                await eventually(lambda proxy=proxy: f"{leaving[7:]} " not in proxy.file.read_text())
            for proxy in proxies:
                await watched.waits_for(str(proxy.file))
                assert (await echo(proxy.address, "/models/llama/v1/x"))[0] == leaving
                assert await (await asyncio.create_subprocess_shell(proxy.reload)).wait() == 0
            await let_go(watched)
            for reader, writer, rest in slow:
                writer.write(rest)
                assert f'["{staying}", "/v1/x", 2]' in (await reader.read()).decode()
                writer.close()


@isolated
async def test_haproxy_checks_an_https_worker_and_nginx_runs_the_manuals_template(cluster, etcd, stack, tmp_path):
    authority, tls = Authority(tmp_path), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*authority.issue("worker", "localhost"))
    async with echoing(etcd, ModelCard(name="safe"), tls, "localhost") as safe, echoing(etcd) as plain:
        haproxy = await proxied("haproxy", cluster, stack, tmp_path, {"SSL_CERT_FILE": str(authority.cert)})
        (tmp_path / "other").mkdir()
        wary = await proxied("haproxy", cluster, stack, tmp_path / "other")
        nginx = Proxy("nginx", tmp_path)
        (source,) = re.findall(r"(?s)```jinja\n(.*?)```", (ROOT / "docs/routers.md").read_text())
        (template := tmp_path / "llama.j2").write_text(source.replace("127.0.0.1:8080", nginx.address))
        arguments = "--template", template, "--reload", nginx.reload, "--confirm", f"http://{nginx.address}/stamp"
        stack.enter_context(
            rollbook("watch", "-w", "model=llama", "--output", nginx.file, *arguments, etcd=cluster.endpoints)
        )
        await nginx.started(stack)
        await have_confirmed(etcd, 3)
        assert (await echo(haproxy.address, "/models/safe/v1/x"))[0] == safe
        assert await echo(wary.address, "/models/safe/v1/x") == 503
        assert (await echo(nginx.address, "/v1/x"))[0] == plain
        async with draining(etcd, plain) as watched:
            await let_go(watched)
        assert await echo(nginx.address, "/v1/x") == 502


@isolated
async def test_a_proxy_streams_at_once_and_loses_nothing_to_reloads_or_a_dead_worker(cluster, etcd, stack, tmp_path):
    ended, outcomes = asyncio.Event(), Counter()

    async def stream(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first\n")
        await ended.wait()
        await response.write(b"last\n")
        return response

    async def keep_asking(session, proxy):
        while not ended.is_set():
            async with session.post(f"http://{proxy.address}/models/llama/v1/x", data=b"{}") as response:
                outcomes[response.status] += 1

    app = web.Application()
    app.router.add_post("/v1/x", stream)
    async with (
        serving_http(app, "127.0.0.1:0") as address,
        register(etcd, ENDPOINT, ModelCard(name="slow"), url=f"http://{address}"),
        register(etcd, ENDPOINT, CARD, url=f"http://127.0.0.1:{free_port()}"),
        echoing(etcd),
        aiohttp.ClientSession() as session,
        task_group() as tasks,
    ):
        proxies, streams = [await proxied(kind, cluster, stack, tmp_path) for kind in ("nginx", "haproxy")], []
        await have_confirmed(etcd, 2)
        for proxy in proxies * 2:
            streams.append(await session.post(f"http://{proxy.address}/models/slow/v1/x"))
            assert await streams[-1].content.readline() == b"first\n"
            tasks.start_soon(keep_asking, session, proxy)
        for _ in range(2):
            async with echoing(etcd) as url:
                await eventually(lambda url=url: all(f"{url[7:]} " in each.file.read_text() for each in proxies))
                async with draining(etcd, url) as watched:
                    await let_go(watched)
        ended.set()
        assert [await each.read() for each in streams] == [b"last\n"] * 4
    print(outcomes)
    assert list(outcomes) == [200]


async def reconciles_and_spares_others(kind, cluster, etcd, stack, folder):
    router = await Router(kind).started(stack)
    async with AsyncExitStack() as engines:
        ours, leaving, theirs, late = [await engines.enter_async_context(StandIn().listening()) for _ in range(4)]
        for each in (ours, leaving, theirs, late):
            each.get_health = lambda: 200
        assert await status_of(f"{router.url}/workers", "POST", json={"url": theirs.url}) in (200, 202)
        await router.lists(theirs.url)
        theirs.names = ["qwen"]
        await engines.enter_async_context(register(etcd, ENDPOINT, CARD, url=ours.url))
        with pushing(router, cluster, folder) as push:
            assert await push.exits() == 2 and "serves 'qwen'" in push.err
        theirs.names = ["llama"]
        await engines.enter_async_context(register(etcd, ENDPOINT, CARD, url=theirs.url))
        async with register(etcd, ENDPOINT, CARD, url=leaving.url):
            push = stack.enter_context(pushing(router, cluster, folder))
            await router.lists(ours.url, leaving.url, theirs.url)
            assert f"the {kind} router" in push.out.lower()
            push.signal(signal.SIGTERM)
            assert await push.exits() == 0
        push = stack.enter_context(pushing(router, cluster, folder))
        await router.lists(ours.url, theirs.url)
        async with register(etcd, ENDPOINT, ModelCard(name="qwen"), url=late.url):
            await push.says("is left out: it serves 'qwen'")
            assert "--where model=" in (await run("push", "--to", router.url, etcd=cluster.endpoints, status=2)).err
        async with draining(etcd, theirs.url) as watched:
            await push.says("from elsewhere")
            await watched.waits_for("has a request there")
            await router.lists(ours.url, theirs.url)
            router.process.kill()
            await router.started(stack)
            await router.lists(ours.url)
            await let_go(watched)
        cluster.kill()
        router.process.kill()
        await router.started(stack)
        await router.lists(ours.url)


@isolated
async def test_push_reconciles_sglang_and_spares_the_workers_of_others(cluster, etcd, stack, tmp_path):
    await reconciles_and_spares_others("sglang", cluster, etcd, stack, tmp_path)


@isolated
async def test_push_reconciles_vllm_and_spares_the_workers_of_others(cluster, etcd, stack, tmp_path):
    await reconciles_and_spares_others("vllm", cluster, etcd, stack, tmp_path)


@isolated
async def test_push_gives_roles_and_keys_and_refuses_a_router_that_has_no_roles(cluster, etcd, stack, tmp_path):
    config = RuntimeConfig(disaggregated_endpoint=DisaggregatedEndpoint(bootstrap_port=8998))
    cards = (
        ModelCard(name="llama", worker_type="prefill", runtime_config=config),
        ModelCard(name="llama", worker_type="decode"),
    )
    async with echoing(etcd, cards[0]) as prefill, echoing(etcd, cards[1]) as decode:
        plain = await Router("vllm").started(stack)
        with pushing(plain, cluster, tmp_path) as push:
            assert await push.exits() == 2 and "--enable-igw" in push.err and await plain.workers() == {}
        sglang, vllm = Router("sglang", "--pd-disaggregation", key="router-key"), Router("vllm", "--enable-igw")
        with pushing(await sglang.started(stack), cluster, tmp_path) as push:
            assert await push.exits() == 3 and "ROLLBOOK_ROUTER_API_KEY" in push.err
        for router in (sglang, await vllm.started(stack)):
            stack.enter_context(pushing(router, cluster, tmp_path, env={"ROLLBOOK_ROUTER_API_KEY": "router-key"}))
            listed = await router.lists(prefill, decode)
            assert [listed[url]["worker_type"] for url in (prefill, decode)] == ["prefill", "decode"]
        assert (await sglang.workers())[prefill]["bootstrap_port"] == 8998
        await cordon(etcd, prefill, force=True)
        for router in (sglang, vllm):
            await router.lists(decode)


@isolated
async def test_push_waits_for_a_successor_and_for_an_addition_that_may_still_land(cluster, etcd, stack, tmp_path):
    router, slow = await Router("sglang", "--dp-aware").started(stack), SGLang()
    async with SGLang().listening() as first, register(etcd, ENDPOINT, CARD, url=first.url):
        with pushing(router, cluster, tmp_path) as earlier:
            await router.lists(f"{first.url}@0")
            earlier.signal(signal.SIGTERM)
            await earlier.exits()
        push = stack.enter_context(pushing(router, cluster, tmp_path))
        await have_confirmed(etcd, 1)
        async with register(etcd, ENDPOINT, CARD, url=slow.url):
            async with draining(etcd, first.url) as watched:
                await push.says("stays until the router has a healthy worker")
                await watched.waits_for("push to")
                async with draining(etcd, slow.url) as pending:
                    await let_go(watched)
                    await pending.waits_for("has a request there")
                    async with slow.listening():
                        await let_go(pending)
                        assert slow.asked and await router.workers() == {}
