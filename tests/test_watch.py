"""What `watch` promises, on etcd itself and through a relay alike."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import replace

import anyio
import pytest

from rollbook.discovery import Closed, InvalidInput, connect, register
from rollbook.watchers import Relay, Selector, alarms, connect_relay, cordon, sync, watch
from tests.rig.records import (
    CARD,
    card,
    contents,
    gone,
    instance,
    joined,
    key,
    lifecycle,
    manifest,
    mark,
    name,
    record,
    registered,
    worker,
    workers,
    write,
)
from tests.rig.serving import served
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with, until
from tests.rig.wire import Wire

TIMING = replace(QUICK, wipe_grace=1.5)


@pytest.fixture(params=["etcd", "relay"])
async def route(request, cluster):
    """A source to watch, and the wire that it hangs on."""
    async with AsyncExitStack() as stack:
        if request.param == "etcd":
            wire = stack.enter_context(Wire(cluster.endpoints))
            yield await stack.enter_async_context(connect(wire.address, timing=TIMING)), wire
        else:
            wire = stack.enter_context(
                Wire((await stack.enter_async_context(served(cluster.endpoints, timing=TIMING))).grpc)
            )
            yield await stack.enter_async_context(connect_relay(wire.address, timing=TIMING)), wire


@pytest.fixture
def source(route):
    return route[0]


async def test_the_first_snapshot_is_a_complete_list(cluster, etcd):
    await write(etcd, workers(range(1, 1501)))
    async with served(cluster.endpoints) as serving, connect_relay(serving.grpc) as relay:
        async with watch(etcd) as direct, watch(relay) as relayed:
            assert len(direct.current.workers) == 1500 and direct.current.status == "live"
            assert relayed.current == direct.current


async def test_every_kind_of_entry_arrives_whole(etcd, source):
    place = {"name": "g", "rank": 0, "parallel": {"tp": 16, "devices_per_node": 8}, "launch": 3, "contact": {"a": "b"}}
    records = (
        worker(1, taints=["a"], max_num_seqs=8, runtime_data={"n": [1, 2.5]})
        | card(1, adapter="sql")
        | lifecycle(1, since=12.5, incarnation="x", labels={"rack": "r1"}, taints=["a"], in_flight=0)
        | mark(1, taints=["b"])
        | worker(2)
        | lifecycle(2, group=place)
        | worker(3)
        | mark(3, cordoned=True, reason="fan", since=1.5, instance="{}")
        | instance(4)
        | manifest("Org/m", min_ready=2, splits=[{"where": ["taint=a"], "percent": 2.5}])
        | manifest("bad", min_ready=-1)
        | {key("mdc", 1) + b"/bad": b"junk", b"v1/mdc/prod/junk": b""}
    )
    async with watch(source, "prod") as fleet:
        revision = await write(etcd, records)
        snapshot = await until(fleet, lambda s: s.revision == revision)
    assert contents(snapshot) == contents(joined(records))


async def test_scopes(etcd, source):
    endpoints = ["prod.llama.generate", "prod.llama.embed", "prod.llama2.generate", "prod2.llama.generate"]
    await write(etcd, {k: v for each in endpoints for k, v in worker(1, each).items()})
    async with watch(source) as everything:
        await live_with(everything, 4)
        for scope, count in [("prod", 3), ("prod.llama", 2), ("prod.llama.embed", 1), ("pro", 0)]:
            async with watch(source, scope) as fleet:
                assert len(fleet.current.workers) == count
    for scope in ("a.b.c.d", "a/b", "a..b"):
        with pytest.raises(InvalidInput, match="scope"):
            async with watch(source, scope):
                pass


async def test_a_transaction_is_never_seen_in_part(etcd, source):
    async with watch(source) as fleet:
        seen = record(fleet)
        for _ in range(20):
            await write(etcd, workers([1, 2]))
            await write(etcd, gone(workers([1, 2])))
        last = await write(etcd, workers([1, 2]))
        await until(fleet, lambda s: s.revision == last)
    assert {(len(s.workers), len(s.excluded)) for s in seen} <= {(0, 0), (2, 0)}


async def test_only_change_wakes_a_reader(etcd, source):
    await write(etcd, worker(1, taints=["a", "b"]))
    async with watch(source, "prod") as fleet:
        await live_with(fleet, 1)
        seen = record(fleet)
        await write(etcd, card(1, taints=["b", "a"]) | instance(1))
        await write(etcd, worker(1, "test.llama.generate") | {b"v1/locks/x": b"1"})
        await write(etcd, gone(card(9)))
        await write(etcd, card(1, taints=["c"]))
        await until(fleet, lambda s: s.workers[name(1)].taints == {"c"})
        assert len(seen) == 1


async def test_a_narrowed_watch_wakes_only_for_its_own_workers(etcd, source):
    await write(etcd, worker(1, taints=["blue"]) | worker(2))
    async with watch(source, "prod", Selector(taints={"blue"})) as fleet:
        assert list((await live_with(fleet, 1)).workers) == [name(1)]
        seen = record(fleet)
        await write(etcd, card(2, taints=["green"]) | worker(3))
        await write(etcd, gone(instance(1)))
        assert list((await live_with(fleet, 0)).excluded) == [name(1)]
        await write(etcd, card(1) | card(2, taints=["blue"]))
        assert contents(await live_with(fleet, 1)) == contents(joined(worker(2, taints=["blue"])))
        assert len(seen) == 2


async def test_a_slow_reader_skips_to_the_newest(etcd, source):
    async with watch(source) as fleet:
        reader = aiter(fleet)
        first = await anext(reader)
        for number in range(1, 21):
            await write(etcd, worker(number))
        await live_with(fleet, 20)
        assert len((await anext(reader)).changes_since(first).added) == 20


async def test_cancelling_a_silent_watch_ends_everything_and_readers_learn(etcd, source):
    await write(etcd, worker(1))
    async with watch(source) as warm:  # So that the relay is up before the tasks are counted.
        await live_with(warm, 1)
    tasks, statuses, failures = asyncio.all_tasks(), [], []

    async def hold_open(task_status):
        async with watch(source) as fleet:
            task_status.started(fleet)
            await anyio.sleep_forever()

    async def iterate():
        statuses.extend([snapshot.status async for snapshot in fleet])

    async def wait():
        with pytest.raises(Closed) as failure:
            await fleet.wait_for(lambda s: len(s.workers) > 1)
        failures.append(failure)

    async with anyio.create_task_group() as readers, anyio.create_task_group() as owner:
        fleet = await owner.start(hold_open)
        readers.start_soon(iterate)
        readers.start_soon(wait)
        await anyio.wait_all_tasks_blocked()
        owner.cancel_scope.cancel()
    assert statuses == ["live", "closed"] and failures and len(fleet.current.workers) == 1
    await eventually(lambda: len(asyncio.all_tasks()) <= len(tasks))


@pytest.mark.parametrize("fault", ["cut", "freeze"])
async def test_a_broken_link_keeps_the_view_as_stale_and_the_next_is_the_truth(etcd, route, fault):
    source, wire = route
    await write(etcd, workers([1, 2, 3]))
    async with watch(source) as fleet:
        await live_with(fleet, 3)
        seen = record(fleet)
        getattr(wire, fault)()
        stale = await until(fleet, lambda s: s.status == "stale")
        assert len(stale.workers) == 3 and stale.error
        confirmed = fleet.confirmed_at
        await write(etcd, gone(worker(3)) | workers([4, 5]))
        wire.mend()
        await live_with(fleet, 4)
        assert [len(s.workers) for s in seen] == [3, 4]
        await eventually(lambda: fleet.confirmed_at > confirmed)


async def test_a_list_that_lacks_most_workers_keeps_them_for_a_while(etcd, route):
    source, wire = route
    await write(etcd, workers([1, 2, 3]))
    async with watch(source) as fleet:
        await live_with(fleet, 3)
        wire.cut()
        await until(fleet, lambda s: s.status == "stale")
        await write(etcd, gone(workers([2, 3])))
        wire.mend()
        held = await until(fleet, lambda s: s.status == "live")
        assert {w.id: w.unconfirmed for w in held.workers.values()} == {"1": False, "2": True, "3": True}
        await write(etcd, worker(2))
        assert set((await live_with(fleet, 2)).workers) == {name(1), name(2)}


async def test_an_unchanged_relist_wakes_nobody(etcd):
    await write(etcd, workers([1, 2]))
    async with watch(etcd) as fleet:
        before, revision = fleet.current, await write(etcd, {b"elsewhere": b"1"})
        await fleet._view.upstream.prove_current(revision)  # No event shows that revision, so it takes a list.
        assert fleet.current is before and fleet.applied_revision == revision


async def test_all_scopes_of_a_connection_share_one_etcd_watcher(cluster, etcd):
    async with AsyncExitStack() as stack:
        fleets = [await stack.enter_async_context(watch(etcd, f"ns{number % 20}")) for number in range(40)]
        await write(etcd, worker(1, "ns7.llama.generate"))
        await live_with(fleets[27], 1)
        assert cluster.watchers() == 1 and sum(len(fleet.current.workers) for fleet in fleets) == 2
    await eventually(lambda: cluster.watchers() == 0)


@pytest.mark.parametrize("where", [Selector(), Selector(model="llama")])
async def test_a_watch_that_outlives_its_connection_closes(cluster, where):
    statuses = []

    async def read(source, task_status):
        async with watch(source, None, where) as fleet:
            task_status.started()
            statuses.append([snapshot.status async for snapshot in fleet][-1])

    async with served(cluster.endpoints) as serving, anyio.create_task_group() as tasks:
        async with connect(cluster.endpoints) as etcd, connect_relay(serving.grpc) as relay:
            await tasks.start(read, etcd)
            await tasks.start(read, relay)
    assert statuses == ["closed", "closed"]


async def test_a_worker_that_stopped_matching_during_a_cut_is_not_held(etcd, route):
    source, wire = route
    await write(etcd, worker(1))
    async with watch(source, None, Selector(avoid={"bad"})) as fleet:
        await live_with(fleet, 1)
        wire.cut()
        await until(fleet, lambda s: s.status == "stale")
        await write(etcd, card(1, taints=["bad"]))
        wire.mend()
        assert (await until(fleet, lambda s: s.status == "live")).workers == {}


async def test_a_link_that_keeps_breaking_does_not_keep_the_dead(etcd, route):
    source, wire = route
    await write(etcd, workers([1, 2, 3, 4]))
    async with watch(source) as fleet:
        wire.cut()
        await until(fleet, lambda s: s.status == "stale")
        await write(etcd, gone(workers([2, 3, 4])))
        for _ in range(100):
            wire.mend()
            if len((await until(fleet, lambda s: s.status == "live")).workers) == 1:
                break
            wire.cut()
            await until(fleet, lambda s: s.status == "stale")
        assert list(fleet.current.workers) == [name(1)]


async def test_the_applied_revision_moves_when_the_view_does_not(etcd, source):
    await write(etcd, worker(1))
    async with watch(source, "prod") as scoped, watch(source, "prod", Selector(model="llama")) as narrowed:
        before = scoped.current, narrowed.current
        for unseen in (worker(1), worker(2, "test.llama.generate")):
            revision = await write(etcd, unseen)
            await eventually(lambda revision=revision: scoped.applied_revision == narrowed.applied_revision == revision)
        assert scoped.current is before[0] and narrowed.current is before[1]


async def test_a_view_whose_loop_was_blocked_is_stale_before_anything_reads_it(etcd, source):
    async with watch(source) as fleet:
        woken = asyncio.ensure_future(asyncio.sleep(0.001))
        await asyncio.sleep(0)
        time.sleep(TIMING.longest_lag)
        await woken
        assert fleet.current.status == "stale"
        await live_with(fleet, 0)


async def test_a_view_with_a_backlog_is_stale_until_it_has_caught_up(cluster, etcd):
    async with connect(cluster.endpoints, timing=replace(QUICK, longest_lag=0.6)) as slow, watch(slow) as fleet:

        def dawdle(_):
            time.sleep(0.02)

        def burst():
            with sync.connect(cluster.endpoints) as writer:
                return [writer.run(write, writer.source, worker(number)) for number in range(1, 100)][-1]

        with fleet._view.listening(dawdle):
            last = await anyio.to_thread.run_sync(burst)
            behind = await until(fleet, lambda s: s.status == "stale")
            assert behind.revision < last and "lags" in behind.error
            assert (await until(fleet, lambda s: s.status == "live" and s.revision > last - 30)).workers


@pytest.mark.parametrize("namespace", ["team:a", "my ns", "équipe", "a.b"])
async def test_any_namespace_of_dynamos_is_listed_and_is_a_scope(etcd, source, namespace):
    scope = namespace + "/" * ("." in namespace)
    await write(etcd, worker(1, f"{namespace}.backend.generate") | worker(2))
    async with watch(source, scope) as whole, watch(source, f"{scope}.backend.generate") as endpoint:
        async with register(etcd, f"{scope}.backend.generate", CARD, url="tcp://127.0.0.1:9/x"):
            for fleet in (whole, endpoint):
                assert {each.namespace for each in (await live_with(fleet, 2)).workers.values()} == {namespace}
            await cordon(etcd, f"{namespace}.backend.generate/1")
            await live_with(whole, 1)
            await cordon(etcd, scope=scope, force=True)
            await live_with(endpoint, 0)


async def test_a_value_that_is_newer_than_rollbook_is_kept_and_routable(etcd, source):
    fields = {
        "tokenizer": {"tekken_json": {"path": "t.json", "checksum": "c"}},
        "gen_config": {"inline": [1]},
        "model_type": "Chat | Teleport",
        "model_input": "Waves",
        "prompt_context": ["later", {"with": "data"}],
        "prompt_formatter": "built_in",
    }
    records = worker(1, fields=fields, tokenizer_backend="later", structural_tag_mode={"with": "data"})
    records[key("instances", 1)] = records[key("instances", 1)][:-1] + b',"device_type":"tpu"}'
    await write(etcd, records)
    async with watch(source) as fleet:
        kept = (await live_with(fleet, 1)).workers[name(1)].card
    assert (kept.tokenizer["tekken_json"].path, kept.gen_config, kept.model_input) == (
        "t.json",
        {"inline": [1]},
        "Waves",
    )
    assert (kept.runtime_config.tokenizer_backend, kept.prompt_formatter) == ("later", "built_in")
    assert kept.runtime_config.structural_tag_mode == {"with": "data"}


async def test_an_expired_worker_is_an_alarm_and_one_that_signs_off_is_not(cluster, etcd, source, caplog):
    async with watch(source) as fleet, watch(source, None, Selector(avoid={"bad"})) as narrowed:
        with alarms(fleet), alarms(narrowed):
            async with registered(etcd, 1) as me:
                (lease,) = cluster.leases()
                async with registered(etcd, 2), registered(etcd, 3) as third:
                    await live_with(narrowed, 3)
                    await third.set_taints({"bad"})
                    await live_with(narrowed, 2)
                for each in (fleet, narrowed):
                    await live_with(each, 1)
                assert "alarm" not in caplog.text
                cluster.ctl("lease", "revoke", lease)
                reporters = 3 if isinstance(source, Relay) else 2  # `serve` has alarms of its own.
                await eventually(lambda: caplog.text.count(f"alarm worker_lost: '{me.name}'") == reporters)
