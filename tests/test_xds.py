"""xDS: the resources of a fleet, and the protocol, with a stand-in for the client."""

import json
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook.discovery import ModelCard
from rollbook.watchers import frontends
from rollbook.watchers.outputs.options import RenderOptions
from rollbook.watchers.outputs.routes import routes
from rollbook.watchers.outputs.xds import xds_pb2 as pb
from rollbook.watchers.outputs.xds.endpoints import Audience
from rollbook.watchers.outputs.xds.resources import CLUSTERS, ENDPOINTS, key_of
from rollbook.watchers.outputs.xds.table import Table
from rollbook.watchers.serve import Access
from rollbook.watchers.testing import MemoryFleet
from tests.rig.draining import draining
from tests.rig.processes import run
from tests.rig.records import card, instance, name, write
from tests.rig.serving import served
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually
from tests.rig.xds import StandIn, shares_in

Code = grpc.StatusCode
TIMING = replace(QUICK, settle=0.05)
ENVOY = Audience("envoy")


def follow(table, fleet, departed=frozenset()):
    list(table.advance(fleet.current))
    return table.publish(lambda: departed)


def shares_of(table):
    return shares_in(pb.DiscoveryResponse.FromString(b"".join(map(table.endpoints, table.keys))))


MODELS = st.sampled_from(["a", "b/ü"])
STEPS = st.one_of(
    st.tuples(
        st.just("add"),
        MODELS,
        st.sampled_from([("aggregated", ()), ("decode", [["prefill"]]), ("prefill", ())]),
        st.sampled_from([0.5, 1, 3]),
        st.sampled_from(["v1", "v2"]),
        st.sampled_from([(), ("alias",)]),
    ),
    st.tuples(st.sampled_from(["cordon", "uncordon", "remove"]), st.integers(0, 9)),
    st.tuples(st.just("declare"), MODELS | st.just("alias"), st.sampled_from([0, 10, 100])),
)


@settings(max_examples=60)
@given(st.lists(st.lists(STEPS, min_size=1, max_size=3), max_size=8))
def test_a_table_that_follows_changes_agrees_with_the_routes_of_the_other_proxies(rounds):
    fleet, table, workers, added = MemoryFleet(), Table(ENVOY, {}), [], 0
    for steps in rounds:
        for kind, *arguments in steps:
            if kind == "add":
                model, (role, needs), weight, version, aliases = arguments
                described = ModelCard(name=model, worker_type=role, needs=needs, aliases=aliases)
                url, labels = f"http://10.0.0.{(added := added + 1)}", {"version": version}
                workers.append(
                    fleet.add(described, url=url, endpoint=f"default.{role}.x", weight=weight, labels=labels)
                )
            elif kind == "declare":
                fleet.declare(arguments[0], splits={"label=version=v2": arguments[1]})
            elif workers:
                getattr(fleet, kind)(worker := workers[arguments[0] % len(workers)])
                workers = [each for each in workers if (kind, each) != ("remove", worker)]
        before, changed = shares_of(table), follow(table, fleet)
        expected = routes(fleet.current, RenderOptions())
        assert (found := shares_of(table)) == {
            key_of(route.model): pytest.approx({each.location.host: each.share for each in route.servers}, abs=1e-6)
            for route in expected
        }
        assert table.listed == {route.model for route in expected if route.servers}
        assert changed >= {key for key in found if found[key] != before.get(key)}


def test_odd_workers_are_left_out_once_with_a_reason_and_spoil_nothing():
    fleet, table = MemoryFleet(), Table(ENVOY, {"known": ["10.0.0.2"], "unknown": []})
    fleet.add(ModelCard(name="m", aliases=["x" * 600]), url="http://[::1]:80")
    fleet.add("m", url="http://10.0.0.3", labels={"protocol": "grpc"})
    twins = [fleet.add("m", url=url) for url in ("http://known:80", "http://10.0.0.2")]
    for url in "http://unknown", "https://known:1", "http://10.0.0.4/path", "tcp://10.0.0.5:1/a":
        odd = fleet.add("m", url=url)
    follow(table, fleet)
    assert shares_of(table) == {"m": {"::1": 0.5, "10.0.0.2": 0.5}}
    assert len(set(table.left_out.values())) == len(table.left_out) == 6
    table.left_out.clear()
    for twin, expected in zip(twins, [{"::1": 0.5, "10.0.0.2": 0.5}, {"::1": 1}], strict=True):
        fleet.update(odd, taints={twin})
        fleet.cordon(twin)
        follow(table, fleet)
        assert shares_of(table) == {"m": expected} and not table.left_out


def test_a_model_stays_known_for_a_while_after_its_last_worker():
    fleet, table = MemoryFleet(), Table(ENVOY, {})
    worker = fleet.add("m", url="http://10.0.0.1")
    follow(table, fleet, {"earlier"})
    fleet.remove(worker)
    follow(table, fleet, {"earlier", "m"})
    assert shares_of(table) == {"earlier": {}, "m": {}}
    follow(table, fleet)
    assert shares_of(table) == {}


def http_worker(number, model="llama", **config):
    return instance(number, transport={"http": f"http://10.0.0.{number}:80"}) | card(number, model=model, **config)


@asynccontextmanager
async def channel_to(endpoints, timing=TIMING, **options):
    async with served(endpoints, timing=timing, **options) as serving:
        async with grpc.aio.insecure_channel(serving.grpc) as channel:
            await channel.unary_unary("/grpc.health.v1.Health/Check")(b"")
            async for status in channel.unary_stream("/grpc.health.v1.Health/Watch")(b""):
                if status == b"\x08\x01":
                    break
            yield channel


async def refusal(client):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await client.start()
    return caught.value.code(), caught.value.details()


async def test_a_change_resends_one_model_and_only_an_ack_confirms_it(cluster, etcd, caplog):
    await write(etcd, http_worker(1) | http_worker(2) | http_worker(3, "other") | http_worker(4, taints=["spot"]))
    async with channel_to(cluster.endpoints) as channel:
        client = await StandIn(channel, scope="prod", where=["avoid=spot"]).start()
        assert client.endpoints == {"llama": {"10.0.0.1": 0.5, "10.0.0.2": 0.5}, "other": {"10.0.0.3": 1}}
        await write(etcd, http_worker(3, "other", taints=["no news"]))
        async with draining(etcd, name(1)) as drain:
            for _ in range(2):
                response = await client.read(ENDPOINTS)
                assert shares_in(response) == {"llama": {"10.0.0.2": 1}}
                await client.ask(ENDPOINTS, response_nonce=response.nonce, error_detail={"message": "no, thanks"})
            response = await client.read(ENDPOINTS)
            await drain.waits_for("envoy stand-in")
            assert caplog.text.count("alarm xds_rejected") == 1 and "no, thanks" in caplog.text
            await client.ack(response)
            assert (await drain.ends()).frontends_let_go


async def test_bad_clients_are_told_why(cluster):
    token = "a-token-that-is-long-enough"
    async with channel_to(cluster.endpoints, access=Access(read_token=token)) as channel:
        assert (await refusal(StandIn(channel)))[0] is Code.UNAUTHENTICATED
        for metadata in {"scope": 5}, {"where": "x"}, {"where": ["x"]}, {"where": ["prefer=a:1"]}:
            assert (await refusal(StandIn(channel, token=token, **metadata)))[0] is Code.INVALID_ARGUMENT
        assert (await StandIn(channel, token=token, padding="x" * 100_000).start()).keys == []


@pytest.mark.slow
async def test_a_stale_server_serves_only_clients_that_have_nothing(cluster, etcd):
    await write(etcd, http_worker(1))
    async with channel_to(cluster.endpoints) as channel:
        first = await StandIn(channel).start()
        cluster.kill()
        with pytest.raises(grpc.aio.AioRpcError, match="stale"):
            await first.read(ENDPOINTS)
        assert (await refusal(StandIn(channel, first.versions)))[0] is Code.UNAVAILABLE
        assert (await StandIn(channel).start()).endpoints == first.endpoints


@pytest.mark.slow
async def test_a_client_keeps_its_id_and_its_fleet_when_etcd_and_serve_start_afresh(cluster, etcd):
    async def listed():
        return [each.id for each, _ in await frontends(etcd) if each.kind == "envoy"]

    for _ in range(30):
        await write(etcd, http_worker(1) | http_worker(2))
    async with channel_to(cluster.endpoints) as channel:
        first, ids = await StandIn(channel).start(), await listed()
    cluster.wipe()
    cluster.start()
    async with (
        channel_to(cluster.endpoints, replace(TIMING, wipe_grace=3)) as channel,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon((again := StandIn(channel, first.versions)).start)
        assert await eventually(listed) == ids
        for number in 1, 2:
            await anyio.sleep(4 * TIMING.settle)  # Time enough to send too little.
            assert again.versions == first.versions
            await write(etcd, http_worker(number))
    assert again.endpoints == first.endpoints and again.versions[CLUSTERS] != first.versions[CLUSTERS]


@pytest.mark.slow
async def test_the_bootstrap_names_bad_input():
    for arguments, cause in (
        (["--listen", "gateway:80"], "IP:PORT"),
        (["--listen", "8080"], "HOST:PORT"),
        (["--session-header", 'a")'], "header"),
        (["--where", "prefer=a:1"], "ignored"),
        (["--relay", "user:secret@host"], "credentials"),
    ):
        assert cause in (await run("bootstrap", "envoy", *arguments, status=2)).err
    printed = await run("bootstrap", "envoy", "--listen", "[::1]:80", "prod", "-w", "label=a=ü")
    assert json.loads(printed.out)["node"]["metadata"]["where"] == ["label=a=ü"]
