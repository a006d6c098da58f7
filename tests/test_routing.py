"""Selection, readiness and broadcast."""

import asyncio

import anyio
import pytest
from aiohttp import web
from hypothesis import given

from rollbook.discovery import InvalidInput, Unreachable, register
from rollbook.discovery._support.http import serving_http
from rollbook.watchers import Selector, watch
from rollbook.watchers.fleet.index import matching
from rollbook.watchers.routing import NoMatch, broadcast, http_request, models, select
from rollbook.watchers.sources.narrowed import Dispatcher, Narrowed
from rollbook.watchers.testing import MemoryFleet
from tests.rig.processes import run
from tests.rig.records import (
    CARD,
    ENDPOINT,
    Offline,
    card,
    contents,
    gone,
    instance,
    joined,
    lifecycle,
    manifest,
    mark,
    name,
    worker,
    workers,
    write,
)
from tests.rig.waiting import live_with, until
from tests.test_join import histories

FLEET = joined(
    worker(1, taints=["gpu=h100", "dynamo.topology/zone=a"], fields={"aliases": ["chat"]})
    | card(1, adapter="sql")
    | worker(2, taints=["gpu=h100", "spot"], fields={"worker_type": "prefill"})
    | lifecycle(2, labels={"rack": "r1"})
    | worker(3, model="other", fields={"worker_type": None})
    | worker(4, taints=["GPU=A100"])
    | mark(4, cordoned=True)
)


@pytest.mark.parametrize(
    "terms, ids",
    [
        ("", "123"),
        ("model=llama", "12"),
        ("model=chat", "1"),
        ("model=sql", "1"),
        ("role=prefill", "2"),
        ("role=aggregated", "13"),
        ("label=rack=r1", "2"),
        ("topology=zone=a", "1"),
        ("taint=gpu=h100 taint=spot", "2"),
        ("avoid=spot", "13"),
        ("prefer=spot:-2", "123"),
    ],
)
def test_selection(terms, ids):
    assert "".join(each.id for each in select(FLEET, Selector.parse(terms.split()))) == ids


def with_weights(number, version):
    return worker(number, runtime_data={"weight_version": version})


def test_a_weight_version_matches_exactly_and_never_when_untold():
    told = with_weights(1, "7") | with_weights(2, 7) | with_weights(3, "70")
    untold = worker(4) | with_weights(5, None) | with_weights(6, True) | with_weights(7, {"step": 7})
    fleet = Offline(told | untold)

    def ids(version):
        return "".join(sorted(each.id for each in select(fleet.view.current, Selector(weight_version=version))))

    assert (ids("7"), ids("70")) == ("12", "3")
    fleet.write(with_weights(1, "70") | with_weights(4, "7"))
    assert (ids("7"), ids("70")) == ("24", "13")
    for version in ("None", "True", "07"):
        with pytest.raises(NoMatch, match=f"weight_version={version} removed"):
            ids(version)


@pytest.mark.parametrize("version", ["", 7])
def test_a_weight_version_that_could_match_nobody_is_refused(version):
    with pytest.raises(InvalidInput, match="weight_version must be text"):
        Selector(weight_version=version)


def test_no_match_says_which_condition_removed_whom():
    with pytest.raises(NoMatch) as refusal:
        select(FLEET, Selector(model="llama", taints={"GPU=A100"}))
    assert str(refusal.value) == (
        f"no worker matches model=llama taint=GPU=A100: model=llama removed {name(3)};"
        f" taint=GPU=A100 removed {name(1)}, {name(2)}; not routable: {name(4)} is cordoned"
    )


@pytest.mark.parametrize("terms", ["model=", "model=a model=b", "label=rack", "prefer=a", "prefer=a:nan", "role=boss"])
def test_a_bad_selector_is_refused(terms):
    with pytest.raises(InvalidInput):
        Selector.parse(terms.split())


@given(histories)
def test_the_index_and_narrowed_views_agree_with_a_scan(history):
    fleet = Offline()
    selectors = [Selector(taints={"a"}), Selector(model="sql"), Selector(model="llama", avoid={"b"})]
    selectors.append(Selector())
    dispatcher = Dispatcher(fleet.view)
    followers = [Narrowed(dispatcher, ("prod",), where) for where in selectors]
    snapshots = []
    for records in history:
        snapshots.append(fleet.write(records))
        dispatcher.dispatch(snapshots[-1])
        for where, follower in zip(selectors, followers, strict=True):
            fresh = Narrowed(Dispatcher(fleet.view), ("prod",), where)
            assert contents(follower.view.current) == contents(fresh.view.current)
    for snapshot in (*snapshots[::-2], *snapshots):
        for where in selectors:
            assert matching(snapshot, where) == {
                key: each for key, each in snapshot.workers.items() if where.matches(each)
            }


def test_every_scope_of_a_namespace_is_told_of_its_invalid_manifest():
    fleet = Offline(manifest())
    dispatcher = Dispatcher(fleet.view)
    followers = [Narrowed(dispatcher, tuple(ENDPOINT.split(".")[:depth]), Selector()) for depth in (1, 2, 3)]
    for change in (manifest(min_ready="many"), gone(manifest()), manifest(min_ready="many"), manifest()):
        dispatcher.dispatch(fleet.write(change))
        assert [contents(each.view.current) for each in followers] == [contents(fleet.view.current)] * 3


def role(number, kind, *needs, component=None, live=True, **fields):
    endpoint = f"prod.{component or kind}.generate"
    return (worker if live else card)(number, endpoint, fields={"worker_type": kind, "needs": needs, **fields})


@pytest.mark.parametrize(
    "records, lacks",
    [
        (role(1, "aggregated") | role(2, "aggregated", component="more"), ""),
        (role(1, "aggregated", live=False), "no worker is routable"),
        (role(1, "decode", ["prefill"]), "decode needs prefill"),
        (role(1, "decode", ["prefill"]) | role(2, "prefill", ["decode"]), ""),
        (role(1, "aggregated") | role(2, "prefill", live=False), "no prefill worker is routable"),
        (role(1, "encode", ["prefill", "decode"], ["aggregated"]) | role(2, "aggregated"), ""),
        (role(1, "encode", ["prefill", "decode"], ["aggregated"]), "encode needs prefill and decode or aggregated"),
        (role(1, "decode") | role(2, "decode", component="more"), "decode is served by 2"),
        (role(1, "decode") | role(2, "decode", model_type="Chat"), "decode is served by 2"),
        (role(1, "decode", ["prefill"]) | role(2, None, component="legacy"), ""),
    ],
)
def test_readiness(records, lacks):
    (model,) = models(joined(records))
    assert model.ready == (not lacks) and "".join(model.lacks).startswith(lacks)


def test_a_rollout_shows_which_fields_differ():
    def replica(number, version, checksum):
        tokenizer = {"hf_tokenizer_json": {"path": f"http://worker-{number}/t.json", "checksum": checksum}}
        config = {"runtime_data": {"weight_version": version}, "taints": [str(number)], "max_num_seqs": 8}
        return worker(number, fields={"tokenizer": tokenizer}, **config)

    (even,) = models(joined(replica(1, "1", "a") | replica(2, "1", "a")))
    (mixed,) = models(joined(replica(1, "1", "a") | replica(2, "2", "b")))
    assert (even.differing, even.capacity.max_num_seqs, even.roles) == ((), 16, {"aggregated": 2})
    assert mixed.differing == ("runtime_data.weight_version", "tokenizer")


async def test_a_broadcast_has_an_outcome_for_everyone(etcd):
    await write(etcd, workers([1, 2, 3, 4, 5, 7]) | lifecycle(5, state="paused"))

    async def call(target, number):
        if number == 2:
            raise ValueError("no")
        if number == 7:
            raise asyncio.CancelledError  # As grpc.aio does when only the call is cancelled.
        if number == 3:
            await write(etcd, gone(worker(4)) | worker(6))
            await until(fleet, lambda s: name(6) in s.workers)
            await anyio.sleep_forever()
        return number * 10

    async with watch(etcd) as fleet:
        options = {
            "arguments": lambda target: {"number": int(target.id)},
            "combine": lambda values: sum(values.values()),
        }
        result = await broadcast(fleet, call, timeout=2, **options)
        assert (result.ok, result.values, result.combined) == (False, {name(1): 10, name(4): 40}, 50)
        assert {key: type(error) for key, error in result.errors.items()} == {
            name(2): ValueError,
            name(3): TimeoutError,
            name(7): Unreachable,
        }
        assert (result.joined, result.left, list(result.skipped)) == ([name(6)], [name(4)], [name(5)])


@pytest.mark.parametrize("meanwhile", ["nothing", "cordoned", "loading", "restarted", "stale"])
async def test_a_broadcast_is_not_ok_if_a_worker_may_have_missed_it(meanwhile):
    source = MemoryFleet()
    first = source.add("llama")
    happenings = {
        "nothing": lambda: source.add("other"),
        "cordoned": lambda: source.cordon(first),
        "loading": lambda: source.add(None, state="starting"),
        "restarted": lambda: source.update(first, state="starting", restarted=True),
        "stale": source.disconnect,
    }

    async def call(_):
        happenings[meanwhile]()

    async with watch(source) as fleet:
        result = await broadcast(fleet, call, Selector(model="llama"))
    assert not result.errors and result.ok == (meanwhile in ("nothing", "cordoned"))
    assert (len(result.joined), bool(result.stale)) == (meanwhile in ("loading", "restarted"), meanwhile == "stale")


async def test_concurrency_the_minimum_and_sleepers(etcd):
    running, most = set(), []

    async def call(target):
        running.add(target.name)
        most.append(len(running))
        await anyio.lowlevel.checkpoint()
        running.remove(target.name)

    async with watch(etcd) as fleet, anyio.create_task_group() as tasks:
        with pytest.raises(NoMatch, match="none is routable"):
            await broadcast(fleet, call, timeout=0.01)
        tasks.start_soon(write, etcd, workers(range(1, 11)) | lifecycle(1, state="paused") | mark(2, cordoned=True))
        result = await broadcast(fleet, call, concurrency=3, min_workers=10, include_resting=True)
        assert (result.ok, len(result.outcomes), result.skipped, max(most)) == (True, 10, {}, 3)
        with pytest.raises(NoMatch, match="only 8 of 9"):
            await broadcast(fleet, call, min_workers=9, timeout=0.01)


@pytest.mark.slow
async def test_the_broadcast_command(cluster, etcd):
    async def answer(request):
        if request.path == "/b/flaky":
            return web.json_response({"success": False})
        return web.json_response({"got": await request.text(), "key": request.headers.get("Authorization")})

    app = web.Application()
    app.router.add_post("/{worker}/{action}", answer)
    env = {"ETCD_ENDPOINTS": cluster.endpoints, "ROLLBOOK_ENGINE_API_KEY": "hunter2"}
    assert "none is routable" in (await run("broadcast", "prod", "POST", "/x", env=env, status=1)).err
    async with serving_http(app, "127.0.0.1:0") as address, watch(etcd) as fleet:
        async with (
            register(etcd, ENDPOINT, CARD, url=f"http://{address}/a"),
            register(etcd, ENDPOINT, CARD, url=f"http://{address}/b"),
        ):
            await live_with(fleet, 2)
            good = await run("broadcast", "prod", "POST", "/reset", "--data", '{"n":1}', "--json", env=env)
            assert [each["body"] for each in good.json["workers"]] == [{"got": '{"n": 1}', "key": "Bearer [key]"}] * 2
            assert "1 of 2 succeeded" in (await run("broadcast", "prod", "POST", "/flaky", env=env, status=1)).out
            assert "HTTP 405" in (await run("broadcast", "prod", "GET", "/reset", env=env, status=1)).out


async def test_an_http_request_is_never_sent_on_a_connection_that_the_engine_may_be_closing():
    connections = set()

    async def answer(request):
        connections.add(request.transport)
        return web.json_response({})

    app = web.Application()
    app.router.add_post("/reset", answer)
    async with serving_http(app, "127.0.0.1:0") as address, http_request("POST", "/reset") as call:
        (engine,) = joined(instance(1, transport={"http": f"http://{address}"}) | card(1)).workers.values()
        assert [await call(engine), await call(engine)] == [{}, {}]
    assert len(connections) == 2


@pytest.mark.parametrize("option", ["body", "jsno", "allow_redirects", "str_or_url"])
async def test_an_http_request_refuses_an_unknown_option_before_any_worker_is_called(option):
    with pytest.raises(TypeError, match=f"{option}.*headers.*json"):
        async with http_request("POST", "/", json={}, **{option: 1}):
            pass
