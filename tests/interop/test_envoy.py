"""A real Envoy, and gRPC's own xDS client, on `serve`."""

import asyncio
import io
import itertools
import json
import os
import re
import signal
import ssl
import sys
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

import aiohttp
import grpc
import openai
import pytest

from rollbook.discovery import ModelCard, register
from rollbook.discovery._support.rpc import grpc_server, serving_grpc
from rollbook.watchers import cordon, frontends, uncordon, watch
from rollbook.watchers.serve import Access
from tests.rig.certificates import Authority
from tests.rig.draining import draining
from tests.rig.isolation import on_loopback_only
from tests.rig.llama import Llama, chat, is_whole
from tests.rig.ports import free_port
from tests.rig.processes import Process, rollbook, run
from tests.rig.programs import BIN, ROOT, conda, envoy
from tests.rig.records import CARD, ENDPOINT, card, manifest, write
from tests.rig.rollouts import losing_nothing, restart_all
from tests.rig.serving import served
from tests.rig.waiting import eventually, live_with, status_of
from tests.rig.xds import echo, running_envoy

pytestmark = [pytest.mark.interop, pytest.mark.timeout(300)]
isolated = on_loopback_only(envoy, lambda: conda("etcd"), lambda: conda("llama-server"))

TOKEN = "a-token-that-is-long-enough"
ODD = 'Org/ü "x"\n%s~41 *'


async def counts(gateway, model, total, at_once=8, **options):
    async def some():
        return [await gateway.ask(model, **options) for _ in range(total // at_once)]

    return Counter(itertools.chain(*await asyncio.gather(*(some() for _ in range(at_once)))))


async def raw_status(gateway, path):
    """No client library may tidy the path."""
    reader, writer = await asyncio.open_connection(*gateway.address.split(":"))
    body = '{"model": "llama"}'
    writer.write(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    status = int((await reader.readline()).split()[1])
    writer.close()
    return status


async def xds_clients(etcd):
    return [each for each, _ in await frontends(etcd) if each.kind in ("envoy", "grpc")]


@isolated
async def test_envoy_is_an_openai_gateway(cluster, etcd, tmp_path, caplog):
    authority, tls = Authority(tmp_path), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*authority.issue("worker", "localhost"))
    wrong = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    wrong.load_cert_chain(*authority.issue("other", "elsewhere"))
    async with AsyncExitStack() as stack:

        async def worker(name, model, url="http://{}", tls=None, aliases=(), **fields):
            address = await stack.enter_async_context(echo(name, tls))
            url = url.format(address, port=address.rpartition(":")[2])
            described = ModelCard(name=model, aliases=aliases, **fields)
            endpoint = f"prod.{described.worker_type}.generate"
            return await stack.enter_async_context(register(etcd, endpoint, described, url=url))

        first = await worker("a", "llama", aliases=["chat", ODD])
        await first.add_adapter("sql")
        await worker("b", "llama", "http://localhost:{port}")
        await worker("path", "llama", "http://{}/prefix")
        await worker("nameless", "llama", "http://nowhere.invalid:{port}")
        await stack.enter_async_context(register(etcd, ENDPOINT, CARD, url=f"http://127.0.0.1:{free_port()}"))
        await worker("tls", "secure", "https://localhost:{port}", tls)
        await worker("impostor", "impostor", "https://localhost:{port}", wrong)
        await worker("decode", "split", worker_type="decode", needs=[["prefill"]])
        await write(etcd, manifest("parked") | card(9, "other.a.b", model="foreign"))
        serving = await stack.enter_async_context(served(cluster.endpoints))
        gateway = await stack.enter_async_context(
            running_envoy(serving.grpc, tmp_path, "prod", "--engine-ca", authority.cert)
        )
        names = "llama", "chat", ODD, "sql", "secure", "impostor"
        await gateway.lists(*names)

        assert (await counts(gateway, "llama", 80)).keys() == {"a", "b"}  # Though a third refuses connections.
        assert [await gateway.ask(name) for name in ("chat", ODD, "sql", "secure")] == ["a", "a", "a", "tls"]
        assert await gateway.ask("impostor") == (503, "worker_lost")
        assert "its URL has a path" in caplog.text and "doesn't resolve" in caplog.text
        for name in "split", "parked":
            assert await gateway.ask(name) == (503, "model_not_ready")
        for name in "foreign", "LLAMA", "../rollbook":
            assert await gateway.ask(name) == (404, "model_not_found")
        for body in b"", b"{", b"[]", b'{"model": {}}', b'{"model": ""}':
            chosen = {"x-rollbook-cluster": "model/llama"}
            assert await gateway.ask("", json=None, data=body, headers=chosen) == (400, "model_required")

        prefill = await worker("prefill", "split", worker_type="prefill")
        await gateway.lists(*names, "split")
        assert (await counts(gateway, "split", 16)).keys() == {"decode"}
        await cordon(etcd, prefill.name, force=True)
        await gateway.lists(*names)

        for kind in "application/json; charset=utf-8", "application/x-www-form-urlencoded":
            assert await gateway.ask("", json=None, data=b'{"model": "sql"}', headers={"Content-Type": kind}) == "a"
        for odd in b'"\\ud83d"', b"18446744073709551615", b"-Infinity":
            assert await gateway.ask("", json=None, data=b'{"x": %s, "model": "sql"}' % odd) == "a"
            both = b'{"x": {"model": "chat", "y": %s}, "model": "sql"}' % odd
            assert await gateway.ask("", json=None, data=both) == (400, "model_required")
        assert [await status_of(f"http://{gateway.address}/v1/models/{each}") for each in ("sql", "x")] == [200, 404]
        unquoted = b"--b\r\nContent-Disposition: form-data; name=model\r\n\r\nsql\r\n--b--\r\n"
        assert await gateway.ask("", json=None, data=unquoted, headers={"Content-Type": "multipart/form-data"}) == "a"
        form = aiohttp.FormData({"file": io.BytesIO(bytes(range(256)) * 9000), "model": "sql"})
        assert await gateway.ask("", json=None, data=form) == "a"
        for mebibytes, outcome in (20, {"a", "b"}), (65, {(413, "request_too_large")}):
            body = io.BytesIO(b'{"prompt": "%s", "model": "llama"}' % (b"x" * (mebibytes << 20)))
            assert await gateway.ask("", json=None, data=body) in outcome

        assert await raw_status(gateway, "/v1/chat/completions?a=/../b") == 200
        for path in [
            "/sleep",
            "/v1",
            "/v1/../sleep",
            "/v1/%2e%2E/sleep",
            "/v1/..%2Fsleep",
            "/v1/..%5csleep",
            "/v1/..;/sleep",
        ]:
            assert await raw_status(gateway, path) in (400, 404), path
        for path in [r"/v1/%252e%252e/x", r"/v1/..\sleep", r"//v1//load_lora_adapter", r"/v1/unload_lora%5fadapter/"]:
            assert await raw_status(gateway, path) in (400, 404), path

        slow = gateway.ask("sql", params={"sleep": 16}, headers={"x-envoy-upstream-rq-timeout-ms": "1"})
        assert await slow == "a"
        assert "rejected" not in gateway.process.err and "deprecated" not in gateway.process.err


@isolated
async def test_envoy_meets_a_split_and_keeps_sessions(cluster, etcd, tmp_path):
    async with AsyncExitStack() as stack:
        for name, options in ("light", {}), ("heavy", {"weight": 2}), ("canary", {"labels": {"version": "v2"}}):
            address = await stack.enter_async_context(echo(name))
            await stack.enter_async_context(register(etcd, ENDPOINT, CARD, url=f"http://{address}", **options))
        await write(etcd, manifest(splits=[{"where": ["label=version=v2"], "percent": 10}]))
        serving = await stack.enter_async_context(served(cluster.endpoints))
        gateway = await stack.enter_async_context(running_envoy(serving.grpc, tmp_path, "--session-header", "X-User"))
        await gateway.lists("llama")
        found = await counts(gateway, "llama", 1600, at_once=16)
        print(found)
        assert found == pytest.approx({"light": 480, "heavy": 960, "canary": 160}, abs=16)

        async def homes(gateway):
            return [await gateway.ask("llama", headers={"X-User": str(number)}) for number in range(400)]

        first = await homes(gateway)
        async with running_envoy(serving.grpc, tmp_path, "--session-header", "X-User") as another:
            await another.lists("llama")
            assert first == await homes(another) and 15 < first.count("canary") < 70
        session, asked = {"X-User": str(first.index("light"))}, []
        for _ in range(30):
            asked.append(asyncio.create_task(gateway.ask("llama", headers=session, params={"sleep": 3})))
            await gateway.ask("llama")  # Envoy counts a request only once it has a connection.
        crowd = Counter(await asyncio.gather(*asked))
        assert 0 < crowd["light"] < 20 and crowd.keys() <= set(first)


@isolated
async def test_a_rolling_restart_of_llama_servers_fails_no_request(cluster, etcd, model, tmp_path):
    relay = f"127.0.0.1:{free_port()}"

    async def chats(session):
        for stream in [True, True, True, False] * 15:
            async with session.post("/v1/chat/completions", json=chat(3, stream)) as response:
                assert response.ok and (await is_whole(response) if stream else "usage" in await response.json())

    with ExitStack() as stack:
        for llama in Llama(model, "--metrics"), Llama(model), Llama(model, "--metrics"):
            stack.enter_context(rollbook("register", "--url", llama.url, "--", *llama.command, etcd=cluster.endpoints))
        server = stack.enter_context(rollbook("serve", "--grpc", relay, etcd=cluster.endpoints))
        async with watch(etcd) as fleet, running_envoy(f"127.0.0.1:{free_port()},{relay}", tmp_path) as gateway:
            await live_with(fleet, 3)
            await gateway.lists("tiny")
            async with openai.AsyncOpenAI(base_url=f"http://{gateway.address}/v1", api_key="none") as client:
                assert [each.id async for each in client.models.list()] == ["tiny"]
                with pytest.raises(openai.NotFoundError) as refused:
                    await client.embeddings.create(model="other", input="a")
                assert refused.value.code == "model_not_found"
            await asyncio.gather(*(chats(gateway.session) for _ in range(4)))
            (before,) = await xds_clients(etcd)
            async with losing_nothing({"Envoy": gateway.address}, chat(150), clients=4):
                server.signal(signal.SIGTERM)
                assert await server.exits() == 0 and "Traceback" not in server.err
                assert [(each.id, each.silent) for each in await xds_clients(etcd)] == [(before.id, True)]
                stack.enter_context(rollbook("serve", "--grpc", relay, etcd=cluster.endpoints))
                await restart_all(cluster, fleet, timeout=100)
            assert {each.id for each in await xds_clients(etcd)} == {before.id}


@isolated
async def test_envoy_with_a_token_and_mutual_tls_confirms_drains_and_outlasts_outages(cluster, etcd, tmp_path):
    authority, relay = Authority(tmp_path), f"127.0.0.1:{free_port()}"
    (cert, key), (own_cert, own_key) = authority.issue("serve"), authority.issue("envoy")
    access = Access(read_token=TOKEN, tls_cert=cert, tls_key=key, tls_client_ca=authority.cert)
    env = {
        "ROLLBOOK_TOKEN": TOKEN,
        "ROLLBOOK_TLS_CA_FILE": str(authority.cert),
        "ROLLBOOK_TLS_CERT_FILE": str(own_cert),
        "ROLLBOOK_TLS_KEY": own_key.read_text(),
    }
    async with AsyncExitStack() as stack:
        a, b = [
            await stack.enter_async_context(register(etcd, ENDPOINT, CARD, url=f"http://{address}"))
            for address in [await stack.enter_async_context(echo(name)) for name in "ab"]
        ]
        gateway = await stack.enter_async_context(running_envoy(relay, tmp_path, "--session-header", "", env=env))
        assert TOKEN not in gateway.bootstrap and "BEGIN" not in gateway.bootstrap
        async with served(cluster.endpoints, relay, access=access):
            await gateway.lists("llama")
            async with running_envoy(relay, tmp_path, env=env | {"ROLLBOOK_TOKEN": "another"}) as stranger:
                await stranger.process.says("needs a valid token")
                assert await stranger.models() is None
            gateway.process.signal(signal.SIGSTOP)
            async with draining(etcd, a.name) as drain:
                await drain.waits_for("envoy")
                gateway.process.signal(signal.SIGCONT)
                assert (await drain.ends()).frontends_let_go
            assert await counts(gateway, "llama", 16, headers={"x-session-id": "7"}) == {"b": 16}
        async with served(f"127.0.0.1:{free_port()}", relay, access=access):
            await gateway.process.says("not synced with etcd yet")
            assert await gateway.ask("llama") == "b"
        await uncordon(etcd, a.name)
        async with served(cluster.endpoints, relay, access=access):

            async def has_both():
                return len(await counts(gateway, "llama", 16)) == 2

            await eventually(has_both)
            gateway.process.signal(signal.SIGSTOP)
            async with draining(etcd, b.name) as drain:
                await drain.waits_for("envoy")
                gateway.process.kill()
                assert "vanished before it let go" in (await drain.ends()).note


@isolated
async def test_the_readmes_first_steps_lead_to_a_gateway_and_a_restart(model, tmp_path):
    _, start, use = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text())
    (tmp_path / "model.gguf").symlink_to(model)
    folders = BIN, Path(envoy()).parent, os.environ["PATH"], Path(conda("llama-server")).parent
    env = {"PATH": ":".join(map(str, folders)), "ROLLBOOK_ETCD_BINARY": conda("etcd"), "LLAMA_ARG_THREADS": "1"}

    async def answers():
        body = chat(3) | {"model": "llama"}
        with suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("POST", "http://127.0.0.1:8080/v1/chat/completions", json=body) as response:
                return response.ok and await is_whole(response)
        return False

    with Process("sh", "-c", f"{start}wait", env=env, cwd=tmp_path):
        await eventually(answers, 60)
        with Process("sh", "-ec", use, env=env) as terminal:
            assert await terminal.exits(60) == 0
            assert '"text_completion"' in terminal.out and terminal.out.count(": done") == 2
        await eventually(answers)


@isolated
async def test_a_grpc_client_follows_weights_and_a_cordon(cluster, etcd):
    lines = map("round-{}:".format, itertools.count())

    async def answers():
        client.tell(line := next(lines))
        return json.loads(await client.says(line))

    async def reaches_both():
        return 30 < (await answers()).get("a", 0) < 70

    async with AsyncExitStack() as stack:
        workers = {}
        for name, host, weight in ("a", "127.0.0.1", 1), ("b", "localhost", 3):

            async def who(*_, name=name):
                return name.encode()

            server, methods = grpc_server(), {"Who": grpc.unary_unary_rpc_method_handler(who)}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Engine", methods)])
            port = (await stack.enter_async_context(serving_grpc(server, "127.0.0.1:0"))).rpartition(":")[2]
            options = {"url": f"http://{host}:{port}", "labels": {"protocol": "grpc"}, "weight": weight}
            described = ModelCard(name="Org/llama-3.1")
            workers[name] = await stack.enter_async_context(register(etcd, ENDPOINT, described, **options))
        serving = await stack.enter_async_context(served(cluster.endpoints, access=Access(read_token=TOKEN)))
        printed = await run("bootstrap", "grpc", "--relay", serving.grpc, "prod", env={"ROLLBOOK_TOKEN": TOKEN})
        assert TOKEN not in printed.out
        env = {"GRPC_XDS_BOOTSTRAP_CONFIG": printed.out.replace("${ROLLBOOK_TOKEN}", TOKEN)}
        client = stack.enter_context(Process(sys.executable, "tests/programs/xds_client.py", described.name, env=env))
        await eventually(reaches_both)
        assert [each.kind for each in await xds_clients(etcd)] == ["grpc"]
        async with draining(etcd, workers["b"].name) as drain:
            assert (await drain.ends()).frontends_let_go
        assert await answers() == {"a": 200}
        await uncordon(etcd, workers["b"].name)
        await eventually(reaches_both)
