from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import aiohttp
import anyio
import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook.discovery import Membership, RollbookError, connect
from rollbook.discovery._support.tasks import task_group
from rollbook.discovery._support.timing import Timing
from rollbook.discovery.format.frontends import Frontend
from rollbook.discovery.frontends.drain_rule import Leaving, Reading, judge_drain, who_may_send
from rollbook.watchers import Selector, announce, connect_relay, cordon, drain, frontends, taint, uncordon, watch
from rollbook.watchers.routing import pool
from rollbook.watchers.wire import SERVICE
from rollbook.watchers.wire import discovery_pb2 as pb
from tests.rig.draining import draining, idle_worker
from tests.rig.pools import url_of
from tests.rig.processes import rollbook, run
from tests.rig.records import lifecycle, name, registered, worker, write
from tests.rig.serving import served
from tests.rig.sidecars import sidecar
from tests.rig.standins import Vllm
from tests.rig.timing import QUICK
from tests.rig.waiting import becomes, eventually, live_with, until
from tests.rig.wire import Wire

WORKER = name(1)

frontend = st.builds(
    Frontend,
    id=st.sampled_from("abc"),
    kind=st.just("pool"),
    scope=st.sampled_from(["", "prod", "prod.llama", "prod.other", "test"]),
    applied=st.integers(0, 20),
    using=st.frozensets(st.sampled_from([WORKER, name(2), "group", "*"]), max_size=2),
    silent=st.booleans(),
)
reading = st.builds(Reading, st.none() | st.integers(0, 2), st.booleans(), st.sampled_from(["", "", "gone"]))


@given(st.lists(frontend, max_size=4), st.lists(frontend, max_size=2), st.lists(reading, min_size=1, max_size=2))
def test_idle_takes_every_piece_of_evidence(present, vanished, readings):
    concerned = [each for each in present + vanished if "prod.llama".startswith(each.scope)]
    let_go = {each.id for each in concerned if each.applied >= 10 and each.using <= {name(2)}}
    let_go |= {each.id for each in present + vanished if each not in concerned}
    proved = all(each.id in let_go for each in concerned) and set(readings) == {Reading(0, True)}
    now = judge_drain(WORKER, who_may_send(Leaving(WORKER, 10, "group"), present, vanished), readings)
    assert (now.phase == "idle") == proved
    assert bool(now.waiting_for) == (now.phase == "busy") and bool(now.note) == (now.phase == "unknown")


@asynccontextmanager
async def routing(source, scope="prod", **options):
    async with watch(source, scope, **options) as fleet, pool(fleet, url_of, close_timeout=0) as workers:
        yield workers


@pytest.fixture(params=["etcd", "relay"])
async def source(request, cluster, etcd):
    if request.param == "etcd":
        yield etcd
    else:
        async with served(cluster.endpoints) as serving, connect_relay(serving.grpc) as relay:
            yield relay


async def kinds(etcd):
    return sorted(each.kind for each, _ in await frontends(etcd) if each.kind != "serve")


async def test_a_drain_that_is_given_up_keeps_its_cordon_and_no_longer_says_that_it_runs(etcd):
    async with registered(etcd) as me, watch(etcd) as fleet:
        await me.update(counts_requests=True, in_flight=1)
        with anyio.CancelScope() as scope:
            await drain(etcd, me.name, force=True, progress=lambda _: scope.cancel())
        await becomes(fleet, "cordoned", lambda each: not each.mark.drain_since)


async def test_a_drain_waits_for_a_pools_last_request(etcd, source):
    async with idle_worker(etcd) as me, routing(source) as workers, routing(source, "other"):
        assert await kinds(etcd) == ["pool", "pool"]
        ticket = await workers.checkout()
        async with draining(etcd, me.id) as watched:
            await watched.waits_for("has a request there")
            ticket.release()
            assert (await watched.ends()).phase == "idle"
    await eventually(lambda: has_kinds(etcd, []))


async def test_a_request_counts_though_its_worker_no_longer_matches(etcd):
    async with idle_worker(etcd) as me, routing(etcd, where=Selector(avoid={"slow"})) as workers:
        ticket = await workers.checkout()
        await taint(etcd, me.id, add={"slow"})
        await eventually(lambda: not workers.clients)
        async with draining(etcd, me.id) as watched:
            await watched.waits_for("has a request there")
            ticket.release()
            assert (await watched.ends()).phase == "idle"


async def test_a_router_with_a_table_of_its_own(etcd, source):
    async with idle_worker(etcd) as me, watch(source, "prod") as fleet, announce(fleet, "mine") as router:
        router.applied(table := await live_with(fleet, 1))
        async with draining(etcd, me.id) as watched:
            with router.request(table.workers[me.name]):
                assert "router mine on " in (await watched.waits_for("has not applied")).waiting_for[0]
                assert [lag > 0 for each, lag in await frontends(etcd) if each.name == "mine"] == [True]
                await eventually(lambda: router.applied(fleet.current) or "a request there" in str(watched.seen[-1]))
            assert (await watched.ends()).phase == "idle"
        assert {lag for _, lag in await frontends(etcd)} == {0}


async def test_an_idle_fleet_writes_nothing_and_no_frontend_hears_another(cluster, etcd):
    async with idle_worker(etcd) as me, served(cluster.endpoints, timing=QUICK) as serving, AsyncExitStack() as stack:
        relay = await stack.enter_async_context(connect_relay(serving.grpc))
        for each in (etcd, etcd, relay, relay):
            workers = await stack.enter_async_context(routing(each))
        fleet = await stack.enter_async_context(watch(relay, "prod"))
        await eventually(lambda: '"keeps_marks":true' in cluster.ctl("get", "--prefix", "v1/frontends/*/"))
        assert len(cluster.keys("v1/frontends/")) == 3
        before, confirmed = cluster.revision(), fleet.confirmed_at
        for _ in range(20):
            (await workers.checkout()).release()
        await me.set_taints({"new"})
        await eventually(lambda: fleet.confirmed_at > confirmed + 0.5)
        assert cluster.revision() == before + 1


@pytest.mark.parametrize("returns", [True, False])
async def test_a_frozen_frontend_is_waited_for_and_named_if_it_vanishes(cluster, etcd, returns):
    with Wire(cluster.endpoints) as wire:
        async with idle_worker(etcd) as me, connect(wire.address) as far, routing(far):
            wire.freeze()
            async with draining(etcd, me.id) as watched:
                await watched.waits_for("has not applied")
                if not returns:
                    cluster.ctl("lease", "revoke", *cluster.frontend_leases())
                    end = await watched.ends()
                    assert end.phase == "unknown" and end.note.startswith("pool ") and "vanished" in end.note
                wire.mend()
                assert not returns or (await watched.ends()).phase == "idle"
            await eventually(lambda: kinds(etcd))


async def test_a_frontend_that_leaves_in_order_has_let_go(etcd):
    async with idle_worker(etcd) as me, watch(etcd) as fleet, AsyncExitStack() as stack:
        stop = anyio.Event()

        async def route(task_status):
            async with announce(fleet) as router:
                router.applied(await live_with(fleet, 1))
                task_status.started()
                await stop.wait()

        await (await stack.enter_async_context(task_group())).start(route)
        async with draining(etcd, me.id) as watched:
            await watched.waits_for("router")
            stop.set()
            assert (await watched.ends()).phase == "idle"


async def test_a_deleted_record_is_put_back(cluster, etcd):
    async with routing(etcd):
        cluster.ctl("del", "--prefix", "v1/frontends/")
        await eventually(lambda: kinds(etcd))


@pytest.mark.parametrize(
    "record", [b'{"format": 2}', b'{"format": 1, "frontends": [{"id": "x", "kind": "pool", "scope": "a.b.c.d"}]}']
)
async def test_a_record_that_cannot_be_read_holds_a_drain_up(etcd, record):
    await write(etcd, {b"v1/frontends/prod/x": record})
    async with idle_worker(etcd) as me, draining(etcd, me.id) as watched:
        await watched.waits_for("unreadable v1/frontends/prod/x")


async def test_a_wipe_is_no_proof(cluster):
    async with connect(cluster.endpoints, timing=QUICK) as etcd, registered(etcd) as me:
        await me.update(counts_requests=True, in_flight=5)
        async with draining(etcd, me.id) as watched:
            await watched.waits_for("its engine")
            cluster.wipe()
            cluster.start()
            end = await watched.ends()
            assert end.phase == "unknown" and "etcd lost its data" in end.note


async def test_after_a_wipe_the_frontends_get_a_leases_time_to_return(cluster, monkeypatch):
    monkeypatch.setenv("ETCD_LEASE_TTL", "600")
    async with connect(cluster.endpoints, timing=QUICK) as etcd, idle_worker(etcd, ttl=10) as me, watch(etcd) as fleet:
        cluster.wipe()
        cluster.start()
        await eventually(cluster.keys)
        async with draining(etcd, me.id) as watched:
            await eventually(lambda: me.mark and me.mark.recount == me.lifecycle.counted_for > 0)
            await me.update(labels={"answered": "yes"})
            assert not (await becomes(fleet, "cordoned", lambda each: each.lifecycle.labels)).lifecycle.counted_for
            await watched.waits_for("its engine")


async def test_a_worker_that_vanishes_is_no_proof(etcd):
    records = worker(1) | lifecycle(1, counts_requests=True, in_flight=5, counted_for=0)
    await write(etcd, records)
    async with draining(etcd, "1") as watched:
        assert (await watched.waits_for("its engine")).in_flight == 5
        await write(etcd, dict.fromkeys(records))
        assert "no longer registered" in (await watched.ends()).note


async def test_a_zero_from_an_earlier_cordon_is_not_believed(etcd):
    async with registered(etcd) as me, routing(etcd):
        await cordon(etcd, me.id, force=True)
        await me.update(counts_requests=True, in_flight=0)
        await uncordon(etcd, me.id)
        await me.wait_for(lambda me: not me.mark)
        async with draining(etcd, me.id) as watched:
            await me.wait_for(lambda me: me.mark and me.mark.recount)
            await me.update(labels={"asked": "yes"})
            assert me.lifecycle.counted_for != me.mark.recount
            assert (await watched.waits_for("its engine")).in_flight is None
            await me.update(in_flight=0)
            assert (await watched.ends()).phase == "idle"
        assert [each.phase for each in await drain(etcd, me.id)] == ["idle"]


@pytest.mark.parametrize(("first", "phase"), [(0, "unknown"), (3, "idle")])
async def test_a_sidecar_that_takes_no_questions_must_count_after_ours(etcd, first, phase):
    await write(etcd, worker(1) | lifecycle(1, counts_requests=True, in_flight=first))
    async with routing(etcd), watch(etcd) as fleet, draining(etcd, "1") as watched:
        if first:
            await becomes(fleet, "cordoned", lambda each: each.mark.recount)
            await write(etcd, lifecycle(1, counts_requests=True, in_flight=2))
            await eventually(lambda: watched.seen[-1].in_flight == 2)
            await write(etcd, lifecycle(1, counts_requests=True, in_flight=0))
        assert (await watched.ends()).phase == phase


async def test_where_the_engine_counts_nothing_the_frontends_are_still_heard(etcd):
    await write(etcd, worker(1))
    async with routing(etcd) as workers:
        ticket = await workers.checkout()
        async with draining(etcd, "1") as watched:
            await watched.waits_for("has a request there")
            ticket.release()
            end = await watched.ends()
            assert end.phase == "unknown" and end.note.endswith("every frontend that rollbook knows has let go")


async def test_a_lifted_hold_ends_the_drain(etcd):
    async with registered(etcd) as me:
        await me.update(counts_requests=True)
        with pytest.raises(RollbookError, match="uncordoned while it drained"):
            async with draining(etcd, me.id) as watched:
                await watched.waits_for("its engine")
                await uncordon(etcd, me.id)
                await watched.ends()


async def test_a_headless_member_is_idle_when_its_group_is(cluster, etcd):
    def place(rank):
        return Membership(name="g", rank=rank, size=2, headless=bool(rank))

    async with registered(etcd, 1, group=place(0)) as leader, registered(etcd, 2, None, group=place(1)) as member:
        await leader.update(counts_requests=True)
        async with routing(etcd) as workers:
            ticket = await workers.checkout(timeout=30)
            async with draining(etcd, member.id) as watched:
                await watched.waits_for("has a request there")
                ticket.release()
                await watched.waits_for("its engine")
                await leader.update(in_flight=0)
                assert (await watched.ends())[:2] == (member.name, "idle")
        assert cluster.keys("v1/marks/") == [f"v1/marks/prod/llama/generate/{member.id}"]


async def test_a_drain_can_wait_for_the_budget(etcd):
    async with idle_worker(etcd) as me, routing(etcd), draining(etcd, me.id, force=False, wait=True) as watched:
        assert not (await watched.waits_for("the budget")).is_cordoned
        async with registered(etcd, 2):
            assert (await watched.ends()).phase == "idle"


async def test_a_poller_has_applied_a_change_by_its_next_poll(cluster, etcd):
    timing = replace(QUICK, ping_timeout=30, second_poll=0.3)
    async with idle_worker(etcd) as me, served(cluster.endpoints, timing=timing) as serving, watch(etcd) as fleet:

        async def poll(session, feed="traefik"):
            async with session.get(f"http://{serving.http}/feeds/{feed}?scope=prod") as response:
                return response.status == 200 and await response.text()

        async with aiohttp.ClientSession() as one, aiohttp.ClientSession() as twin, aiohttp.ClientSession() as once:
            await eventually(lambda: poll(one, "prometheus"))
            for session in (one, one, twin, twin, once):
                await poll(session)
            await eventually(lambda: has_kinds(etcd, ["poller", "poller"]))
            for _ in range(2):  # It was only slow.
                await poll(once)
            await eventually(lambda: has_kinds(etcd, ["poller"] * 3))
            async with draining(etcd, me.id) as watched:
                await becomes(fleet, "cordoned")
                await eventually(lambda: _lacks_worker(poll(twin)))
                for session in (one, one, once, once):
                    await poll(session)
                await eventually(lambda: len(watched.seen[-1].waiting_for) == 1)
                await watched.waits_for("poller")
                await poll(twin)
                assert (await watched.ends()).phase == "idle"


async def test_a_proxy_that_polls_seldom_is_known_from_its_second_poll(cluster, etcd):
    timing = replace(QUICK, ping_timeout=30, second_poll=0.3)
    async with served(cluster.endpoints, timing=timing) as serving, aiohttp.ClientSession() as session:

        async def poll():
            async with session.get(f"http://{serving.http}/feeds/traefik") as response:
                return response.status == 200 and await response.read()

        await eventually(poll)
        await eventually(lambda: has_kinds(etcd, ["poller"]))
        await eventually(lambda: has_kinds(etcd, []))
        await poll()
        async with idle_worker(etcd) as me, draining(etcd, me.id) as watched:
            await anyio.sleep(2 * timing.second_poll)  # One that had asked only once would be gone by then.
            await watched.waits_for("poller")


async def has_kinds(etcd, wanted):
    return await kinds(etcd) == wanted


async def _lacks_worker(answer):
    return "worker-1" not in await answer


async def test_a_router_over_grpc_that_is_cut_off_is_named(cluster, etcd, monkeypatch):
    monkeypatch.setenv("ETCD_LEASE_TTL", "2")
    async with idle_worker(etcd) as me, served(cluster.endpoints) as serving:
        async with grpc.aio.insecure_channel(serving.grpc) as channel:
            start = channel.stream_stream(f"/{SERVICE}/Announce", pb.Report.SerializeToString, pb.Announced.FromString)
            await (bad := start()).write(pb.Report(id="a b"))
            assert await bad.code() is grpc.StatusCode.INVALID_ARGUMENT
            await (call := start()).write(pb.Report(id="1", name="in-go"))
            await call.read()
            async with draining(etcd, me.id) as watched:
                await watched.waits_for("router in-go on 127.0.0.1")
                call.cancel()
                await watched.waits_for("is silent")
                assert "in-go on 127.0.0.1 vanished" in (await watched.ends()).note


@pytest.mark.slow
async def test_one_record_speaks_for_many_subscribers(cluster, etcd):
    async with idle_worker(etcd) as me, served(cluster.endpoints, timing=Timing(settle=3600)) as serving:
        async with connect_relay(serving.grpc) as relay, AsyncExitStack() as subscribers:
            for number in range(103):
                await subscribers.enter_async_context(watch(relay, "prod", Selector(avoid={str(number)})))
            await eventually(lambda: "and 3 more" in cluster.ctl("get", "--prefix", "v1/frontends/"))
            async with draining(etcd, me.id) as watched:
                await watched.waits_for("96 more frontends")


async def test_a_subscriber_that_does_not_report_is_given_a_moment(cluster, etcd):
    async with idle_worker(etcd) as me, served(cluster.endpoints) as serving:
        async with connect_relay(serving.grpc) as relay, watch(relay):
            await eventually(lambda: has_kinds(etcd, ["subscriber"]))
            assert [each.phase for each in await drain(etcd, me.id, force=True)] == ["idle"]


async def test_a_sidecar_that_is_told_to_stop_waits_for_the_frontends(etcd):
    async with Vllm().listening() as engine, watch(etcd) as fleet, announce(fleet) as router:
        async with sidecar(etcd, engine.url) as stops:
            router.applied(await live_with(fleet, 1))
            stops.set(1)
            await becomes(fleet, "draining")
            with pytest.raises(TimeoutError):
                await fleet.wait_for(lambda now: not now.excluded, 0.8)
            router.applied(fleet.current)
            await until(fleet, lambda now: not now.excluded)


@pytest.mark.slow
async def test_the_commands_say_who_is_waited_for_and_a_killed_sidecar_is_no_proof(cluster, etcd):
    async with Vllm(running=5, shown=5).listening() as engine, watch(etcd) as fleet, announce(fleet, "mine") as router:
        with rollbook("register", "--url", engine.url, "--ttl", "2", etcd=cluster.endpoints) as process:
            router.applied(await live_with(fleet, 1))
            with rollbook("drain", engine.url, "--yes", etcd=cluster.endpoints) as command:
                await command.says("waiting for router mine")
                (row,) = (await run("frontends", "--json", etcd=cluster.endpoints)).json["frontends"]
                assert (row["kind"], row["scope"]) == ("router", "") and row["lag"] > 0 and row["host"]
                assert "mine" in (await run("frontends", etcd=cluster.endpoints)).out
                await eventually(lambda: router.applied(fleet.current) or "5 in flight; waiting for its" in command.out)
                process.kill()
                assert await command.exits() == 5 and "no longer registered" in command.out
