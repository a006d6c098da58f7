"""The gRPC service and the HTTP side, through a client with default settings."""

import ssl
from contextlib import ExitStack, asynccontextmanager

import aiohttp
import anyio
import grpc
import pytest
from anyio.lowlevel import checkpoint
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rollbook.discovery import AccessDenied, InvalidInput
from rollbook.discovery._support.tasks import background
from rollbook.watchers import connect_relay, watch
from rollbook.watchers.outputs.routes import route_prefix
from rollbook.watchers.serve import Access
from rollbook.watchers.serve import encoder as encoding
from rollbook.watchers.serve.feed import Feed
from rollbook.watchers.wire import SERVICE
from rollbook.watchers.wire import discovery_pb2 as pb
from tests.rig.certificates import Authority
from tests.rig.processes import finish, rollbook, run
from tests.rig.records import Offline, card, gone, instance, name, record, registered, worker, workers, write
from tests.rig.serving import served
from tests.rig.waiting import eventually, live_with, until
from tests.rig.wire import Wire

READ, CONTROL = "r" * 16, "c" * 16
Code = grpc.StatusCode


class Client:
    def __init__(self, serving, channel, session):
        self.serving, self.channel, self._session = serving, channel, session

    def stream(self, method, token=None, **fields):
        described = pb.DESCRIPTOR.services_by_name["Discovery"].methods_by_name[method]
        request, reply = map(message_factory.GetMessageClass, (described.input_type, described.output_type))
        call = self.channel.unary_stream(f"/{SERVICE}/{method}", request.SerializeToString, reply.FromString)
        return call(request(**fields), metadata=[("authorization", f"Bearer {token}")] if token else None)

    async def call(self, method, token=None, **fields):
        return [reply async for reply in self.stream(method, token, **fields)]

    async def code(self, method, token=None, **fields):
        try:
            await self.call(method, token, **fields)
        except grpc.aio.AioRpcError as error:
            return error.code()
        return Code.OK

    async def is_serving(self):
        reply = await health_pb2_grpc.HealthStub(self.channel).Check(health_pb2.HealthCheckRequest(service=SERVICE))
        return reply.status == reply.SERVING

    async def get(self, path, method="GET", **headers):
        async with self._session.request(method, f"http://{self.serving.http}{path}", headers=headers) as response:
            await response.read()
            return response

    async def json(self, path):
        return await (await self.get(path)).json()


@asynccontextmanager
async def client_of(endpoints, synced=True, **options):
    async with served(endpoints, **options) as serving, aiohttp.ClientSession() as session:
        async with grpc.aio.insecure_channel(serving.grpc) as channel:
            client = Client(serving, channel, session)
            if synced:
                await eventually(client.is_serving)
            yield client


async def test_a_snapshot_then_deltas_and_explanations(cluster, etcd):
    await write(etcd, worker(1, max_num_seqs=8, taints=["a"]) | card(2) | worker(3, "test.llama.generate"))
    async with client_of(cluster.endpoints) as client:
        (snapshot,) = await client.call("GetSnapshot", scope="prod")
        (found,), (excluded,) = snapshot.workers, snapshot.excluded
        assert (found.name, found.taints, found.runtime_config.max_num_seqs, excluded.name) == (
            name(1),
            ["a"],
            8,
            name(2),
        )
        updates = client.stream("Watch", scope="prod")
        assert (await updates.read()).workers == snapshot.workers
        revision = await write(etcd, gone(worker(1)) | instance(2))
        delta = await updates.read()
        assert (delta.snapshot, delta.revision, delta.removed, delta.workers[0].id) == (False, revision, [name(1)], "2")
        assert (await client.call("Explain", worker="2"))[0].worker.model == "llama"
        assert [(m.namespace, m.ready) for m in (await client.call("ListModels"))[0].models] == [
            ("prod", True),
            ("test", True),
        ]
        assert await client.code("Explain", worker="9") is Code.NOT_FOUND
        assert await client.code("GetSnapshot", scope="a/b") is Code.INVALID_ARGUMENT
        assert await client.code("Watch", selector={"role": "boss"}) is Code.INVALID_ARGUMENT


async def test_no_reply_outgrows_a_default_client(cluster, etcd):
    large = workers(range(1, 301), fields={"user_data": "x" * 30_000})
    enormous = worker(999, taints=["t" * 1_400_000]) | worker(998, fields={"aliases": ["a" * 1_400_000]})
    async with client_of(cluster.endpoints) as client:
        updates = client.stream("Watch")
        await updates.read()
        last = await write(etcd, large | enormous)
        while (update := await updates.read()).more or update.revision < last:
            pass
        parts = await client.call("GetSnapshot")
        assert sum(len(part.workers) for part in parts) == 302 and [part.more for part in parts][-2:] == [True, False]
        assert {part.revision for part in parts} == {last}
        assert len((await client.call("Explain", worker="3e7"))[0].worker.taints[0]) == 1_400_000


async def test_a_slow_subscriber_gets_merged_deltas(cluster, etcd):
    async with client_of(cluster.endpoints) as client:
        slow = client.stream("Watch")
        await slow.read()
        for step in range(300):
            last = await write(etcd, worker(1, taints=[str(step)], fields={"user_data": "x" * 200_000}))
        deltas = [await slow.read()]
        while deltas[-1].revision < last:
            deltas.append(await slow.read())
        assert len(deltas) < 200 and deltas[-1].workers[0].taints == ["299"]


@pytest.mark.slow
async def test_a_thousand_subscribers_share_one_watcher_and_one_encoding(cluster, etcd, monkeypatch):
    encoded, encode = [], encoding.entry_update
    monkeypatch.setattr(encoding, "entry_update", lambda entry: encoded.append(entry) or encode(entry))
    async with client_of(cluster.endpoints, max_subscribers=1000) as client:
        streams = [client.stream("Watch", scope="prod") for _ in range(1000)]
        for stream in streams:
            await stream.read()
        assert await client.code("Watch") is Code.RESOURCE_EXHAUSTED
        await write(etcd, worker(1))
        assert {(await stream.read()).workers[0].id for stream in streams} == {"1"}
        assert (cluster.watchers(), len(encoded)) == (2, 1)  # The second is on the server's own record.
        streams[0].cancel()

        async def has_room():
            return await client.code("GetSnapshot") is Code.OK

        await eventually(has_room)
        assert await client.code("Explain", worker="x" * 70_000) is Code.RESOURCE_EXHAUSTED


async def test_it_starts_without_etcd_and_never_passes_that_off_as_an_empty_fleet(cluster, etcd):
    await write(etcd, instance(1, transport={"http": "http://a:1"}) | card(1))
    cluster.kill()
    feeds = ["/feeds/prometheus", "/feeds/traefik", "/feeds/snapshot", "/readyz"]
    async with client_of(cluster.endpoints, synced=False) as client:
        assert [(await client.get(path)).status for path in (*feeds, "/livez", "/metrics", "/")] == [503] * 4 + [
            200
        ] * 3
        assert await client.code("GetSnapshot") is Code.UNAVAILABLE and not await client.is_serving()
        assert "rollbook_workers" not in await (await client.get("/metrics")).text()
        cluster.start()
        await eventually(client.is_serving)
        assert 'rollbook_workers{state="ready"} 1.0' in await (await client.get("/metrics")).text()
        updates = client.stream("Watch")
        await updates.read()
        cluster.kill()
        assert (await updates.read()).status == pb.STALE
        assert [(await client.get(path)).status for path in feeds] == [503] * 3 + [200]
        stale = await client.get("/feeds/prometheus?scope=prod&model=llama&allow_stale=true")
        assert stale.headers["X-Rollbook-Status"] == "stale" and len(await stale.json()) == 1


@pytest.mark.slow
async def test_a_relay_client_moves_off_a_dead_or_stale_server(cluster, etcd):
    await write(etcd, worker(1))
    with Wire(cluster.endpoints) as upstream_a, Wire(cluster.endpoints) as upstream_b:
        async with served(upstream_a.address) as a, served(upstream_b.address) as b:
            with Wire(a.grpc) as to_a, Wire(b.grpc) as to_b:
                async with connect_relay(f"{to_a.address},{to_b.address}") as relay, watch(relay) as fleet:
                    await live_with(fleet, 1)
                    seen = record(fleet)
                    for count, wire in enumerate((to_a, to_b, upstream_a, upstream_b), 2):
                        wire.cut()
                        await write(etcd, worker(count))
                        await live_with(fleet, count)
                        wire.mend()
                    assert all(snapshot.workers for snapshot in seen)


async def test_changes_need_their_own_token_and_are_logged(cluster, etcd, caplog):
    caplog.set_level("INFO")
    await write(etcd, workers([1, 2]))
    async with client_of(cluster.endpoints) as client:
        assert await client.code("Cordon", CONTROL, target={"worker": "1"}) is Code.PERMISSION_DENIED
    async with (
        client_of(cluster.endpoints, access=Access(read_token=READ, control_token=CONTROL)) as client,
        watch(etcd) as fleet,
    ):
        assert [await client.code("GetSnapshot", token) for token in (None, "x", READ)] == [
            Code.UNAUTHENTICATED
        ] * 2 + [Code.OK]
        assert (
            await client.code("Taint", READ, target={"worker": "1"}, edit="ADD", taints=["a"]) is Code.PERMISSION_DENIED
        )
        assert cluster.keys("v1/marks/") == []
        assert len(await client.call("Taint", CONTROL, target={"scope": "prod"}, edit="ADD", taints=["a"])) == 2
        assert (await client.call("Cordon", CONTROL, target={"worker": "1"}, reason="fan\nforged"))[0].changed
        await until(fleet, lambda s: [w.taints for w in s.workers.values()] == [{"a"}])
        assert await client.code("Drain", CONTROL, target={"worker": "2"}) is Code.FAILED_PRECONDITION
        assert (await client.call("Drain", CONTROL, target={"worker": "2"}, force=True))[
            -1
        ].phase == pb.DrainProgress.UNKNOWN
        assert await client.code("Uncordon", CONTROL, worker="9") is Code.NOT_FOUND
        assert await client.code("SetWeight", READ, target={"worker": "1"}, weight=2) is Code.PERMISSION_DENIED
        assert await client.code("SetWeight", CONTROL, target={"worker": "1"}, weight=0) is Code.INVALID_ARGUMENT
        for given, weight in (({"weight": 2.5}, 2.5), ({}, 1)):
            await client.call("SetWeight", CONTROL, target={"worker": "1"}, **given)
            await until(fleet, lambda s, weight=weight: s.get(name(1)).worker.weight == weight)
        assert await client.code("Taint", CONTROL, target={"worker": "1"}) is Code.INVALID_ARGUMENT
        await client.call("Uncordon", CONTROL, selector={"model": "llama"}, hold="worker")
        await live_with(fleet, 2)
        with pytest.raises(AccessDenied, match="ROLLBOOK_TOKEN"):
            async with connect_relay(client.serving.grpc) as relay, watch(relay):
                pass
        await run("ls", "--relay", client.serving.grpc, env={"ROLLBOOK_TOKEN": READ})
        basic = "Basic dXNlcjpycnJycnJycnJycnJycnJy"  # user:READ
        attempts = [{}, {"Authorization": "Bearer x"}, {"Authorization": f"Bearer {READ}"}, {"Authorization": basic}]
        assert [(await client.get("/metrics", **headers)).status for headers in attempts] == [401, 401, 200, 200]
        assert (await client.get("/readyz")).status == 200
    assert "Cordon by ipv4:127.0.0.1:" in caplog.text and r"fan\nforged" in caplog.text and CONTROL not in caplog.text


async def test_mutual_tls(cluster, tmp_path):
    authority = Authority(tmp_path)
    (cert, key), (own_cert, own_key) = authority.issue("server"), authority.issue("alice")
    async with served(
        cluster.endpoints, access=Access(tls_cert=cert, tls_key=key, tls_client_ca=authority.cert)
    ) as serving:
        env = {"ROLLBOOK_RELAY": serving.grpc, "ROLLBOOK_TLS_CA_FILE": str(authority.cert)}
        await run("ls", env=env | {"ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS": "0.1"}, status=3)
        await run("ls", env=env | {"ROLLBOOK_TLS_CERT_FILE": str(own_cert), "ROLLBOOK_TLS_KEY_FILE": str(own_key)})
        context = ssl.create_default_context(cafile=authority.cert)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        async with aiohttp.ClientSession() as session:
            with pytest.raises(aiohttp.ClientError):
                await session.get(f"https://{serving.http}/metrics", ssl=context)
            context.load_cert_chain(own_cert, own_key)
            assert (await session.get(f"https://{serving.http}/metrics", ssl=context)).status == 200


async def test_unsafe_or_taken_addresses_are_refused(cluster):
    with pytest.raises(InvalidInput, match="ROLLBOOK_TOKEN"):
        Access(control_token=CONTROL).check_address("10.0.0.1:80")
    for tokens in ({"read_token": "short"}, {"read_token": READ, "control_token": READ}):
        with pytest.raises(InvalidInput):
            Access(**tokens)
    async with served(cluster.endpoints) as serving:
        assert "can't listen" in (await run("serve", "--grpc", serving.grpc, etcd=cluster.endpoints, status=2)).err
        taken = await run("serve", "--grpc", "127.0.0.1:0", "--http", serving.http, etcd=cluster.endpoints, status=2)
        assert taken.err == f"rollbook: can't listen on {serving.http}: Address already in use\n"


async def test_another_origin_can_neither_read_nor_change(cluster):
    async with client_of(cluster.endpoints) as client:
        foreign = [{"Origin": "http://evil.example"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "evil.example"}]
        assert [(await client.get("/feeds/snapshot", **headers)).status for headers in foreign] == [403] * 3
        assert (await client.get("/feeds/snapshot", "POST")).status == 405
        own = await client.get("/feeds/snapshot", Origin=f"http://{client.serving.http}")
        assert own.status == 200 and "Access-Control-Allow-Origin" not in own.headers


async def test_feeds_follow_selectors_and_keep_names_as_text(cluster, etcd):
    hostile = "x`) || PathPrefix(`/"
    await write(etcd, worker(9, "dynamo.backend.generate"))
    await write(etcd, instance(8, transport={"http": "http://bad host/"}) | card(8))
    async with (
        registered(etcd, 1, taints={"blue"}, adapters={hostile}),
        registered(etcd, 2),
        client_of(cluster.endpoints) as client,
    ):
        assert sorted(each["targets"] for each in await client.json("/feeds/prometheus")) == [
            ["worker-1:8000"],
            ["worker-2:8000"],
        ]
        assert len(await client.json("/feeds/prometheus?taint=blue")) == 1
        assert len((await client.json("/feeds/snapshot?scope=dynamo"))["workers"]) == 1
        assert (await client.get("/feeds/traefik?taints=blue")).status == 400
        rules = sorted(router["rule"] for router in (await client.json("/feeds/traefik"))["http"]["routers"].values())
        assert rules == [
            "PathPrefix(`/models/llama/v1/`)",
            "PathPrefix(`/models/x~60~29~20~7c~7c~20PathPrefix~28~60~2f/v1/`)",
        ]
    assert [route_prefix(each) for each in ("Org/Llama-3.1", "../a")] == ["/models/Org/Llama-3.1", "/models/~2e~2e~2fa"]


@pytest.mark.slow
async def test_a_weight_version_selects_in_feeds_and_through_a_relay(cluster, etcd):
    old, new = ({"runtime_data": {"weight_version": version}} for version in ("6", "7"))
    await write(etcd, worker(1, **old) | worker(2, **new) | worker(3))
    async with client_of(cluster.endpoints) as client:
        assert len((await client.json("/feeds/snapshot?weight_version=7"))["workers"]) == 1
        wait = ["wait", "--relay", client.serving.grpc, "--where", "weight_version=7", "--min", "2", "--json"]
        assert "1 of 2 workers with weight_version=7" in (await run(*wait, "--timeout", "2", status=1)).err
        waiting = rollbook(*wait)
        await write(etcd, card(1, **new))
        assert len((await finish(waiting)).json["workers"]) == 2


async def test_a_client_may_ping_an_idle_stream_as_often_as_it_likes(cluster, etcd):
    options = [("grpc.keepalive_time_ms", 50), ("grpc.http2.max_pings_without_data", 0)]
    async with client_of(cluster.endpoints) as client, grpc.aio.insecure_channel(client.serving.grpc, options) as eager:
        client.channel = eager
        updates = client.stream("Watch")
        await updates.read()
        await anyio.sleep(1)  # gRPC's default hangs up at the third ping.
        await write(etcd, worker(1))
        assert (await updates.read()).workers


async def test_a_lone_change_goes_out_at_once_and_a_burst_to_many_subscribers_together():
    offline = Offline()
    feed = Feed(offline.view, heartbeat=600)
    async with background() as tasks:
        tasks.start_soon(feed.run)
        await anyio.wait_all_tasks_blocked()
        with ExitStack() as subscribers:
            for _ in range(100):
                subscribers.enter_context(feed.subscribed())
            for number in range(3):
                offline.write(worker(number))
                await checkpoint()
                assert feed.pulse._version == 1
            await feed.pulse.reader().next()
            assert feed.pulse._version == 2


async def test_a_change_and_its_roll_call_go_out_as_one_and_a_later_roll_call_at_once():
    offline = Offline()
    feed, calls = Feed(offline.view, heartbeat=600), offline.view.upstream.roll_call
    async with background() as tasks:
        tasks.start_soon(feed.run)
        await anyio.wait_all_tasks_blocked()
        offline.write(worker(1))
        for call in 1, 2:
            calls.set(calls.value + 1)
            for _ in range(5):
                await checkpoint()
            assert feed.pulse._version == call


async def test_a_client_and_a_server_that_disagree_on_tls(cluster, tmp_path):
    cert, key = Authority(tmp_path).issue("server")
    soon = {"ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS": "0.3"}
    async with served(cluster.endpoints, access=Access(tls_cert=cert, tls_key=key)) as serving:
        refused = await run("ls", "--relay", serving.grpc, env=soon, status=3)
        assert "if it uses TLS, check ROLLBOOK_TLS_CA" in refused.err
    async with served(cluster.endpoints) as serving:
        assert "does not speak TLS" in (await run("ls", "--relay", f"https://{serving.grpc}", env=soon, status=3)).err
