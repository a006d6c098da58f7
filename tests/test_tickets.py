"""Tickets that leave their task, retries, the queue, pairs, and the errors of a pick."""

import asyncio
import gc
from collections import Counter

import aiohttp
import anyio
import httpx
import pytest
from anyio import to_thread, wait_all_tasks_blocked
from anyio.from_thread import start_blocking_portal
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from rollbook.discovery import Closed, InvalidInput, ModelCard, RuntimeConfig
from rollbook.watchers import Selector, watch
from rollbook.watchers.routing import (
    NoMatch,
    QueueFull,
    Ticket,
    UnknownModel,
    WorkerLost,
    broadcast,
    models,
    pool,
    select,
)
from rollbook.watchers.routing.pool.waiting import _waiting
from rollbook.watchers.testing import MemoryFleet
from tests.rig.pools import pooled
from tests.rig.ports import free_port
from tests.rig.standins import StandIn
from tests.rig.waiting import PATIENCE

LLAMA = Selector(model="llama")


@pytest.fixture
def fleet():
    return MemoryFleet()


async def chunks(then):
    yield 1
    await then()
    yield 2


async def queued(request):
    task = asyncio.ensure_future(request)
    await asyncio.sleep(0)
    assert not task.done()
    return task


@pytest.mark.parametrize("while_reading", [True, False])
async def test_a_stream_in_another_task_gets_worker_lost(fleet, while_reading):
    name, lost, closed = fleet.add("llama"), [], []
    async with pooled(fleet, on_lost=lost.append) as workers:
        ticket = await asyncio.ensure_future(workers.checkout(LLAMA))
        ticket.on_release(lambda: closed.append(True))
        stream = ticket.stream(chunks(anyio.sleep_forever))
        assert await asyncio.ensure_future(anext(stream)) == 1
        reading = await queued(anext(stream)) if while_reading else anext(stream)
        fleet.remove(name)
        assert workers.clients == {}
        with pytest.raises(WorkerLost, match=name):
            await reading
        await wait_all_tasks_blocked()
        assert (lost, closed, workers.in_flight) == ([ticket], [True], {})


async def test_a_stream_outlasts_a_cordon_and_releases_its_ticket(fleet):
    name = fleet.add("llama")
    async with pooled(fleet) as workers:
        ticket = await workers.checkout()
        fleet.cordon(name)
        assert workers.clients == {} and workers.in_flight == {name: 1}
        assert [chunk async for chunk in ticket.stream(chunks(wait_all_tasks_blocked))] == [1, 2]
        ticket.release()
        assert workers.in_flight == {}
        with pytest.raises(Closed, match="released"):
            await ticket.run(anyio.sleep(0))


@pytest.mark.parametrize("how", ["unstarted", "half read", "released in a thread"])
async def test_a_dropped_ticket_is_not_leaked(fleet, how):
    fleet.add("llama")
    closed = anyio.Event()

    async def aclose():
        closed.set()

    async with pooled(fleet, max_in_flight=1) as workers:
        ticket = await workers.checkout()
        ticket.on_release(aclose)
        held = [ticket.stream(chunks(anyio.sleep_forever))]
        if how == "half read":
            await anext(held[0])
        elif how == "released in a thread":
            await to_thread.run_sync(ticket.release)
        del ticket, held
        (await workers.checkout(timeout=30)).release()
        assert closed.is_set()


async def test_a_client_that_hangs_up_before_its_response_starts_leaks_no_ticket(fleet):
    fleet.add("llama")
    app = FastAPI()

    @app.get("/")
    async def handler():
        ticket = await workers.checkout()
        return StreamingResponse(ticket.stream(chunks(anyio.sleep_forever)))

    async def hang_up():
        return {"type": "http.disconnect"}

    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    async with pooled(fleet, max_in_flight=1) as workers:
        gc.disable()  # An idle process may never collect.
        try:
            await asyncio.ensure_future(app(scope, hang_up, lambda _: anyio.sleep_forever()))
            (await workers.checkout(timeout=30)).release()
        finally:
            gc.enable()


async def test_waiting_requests_are_served_in_order_and_the_queue_is_bounded(fleet):
    name = fleet.add("llama")
    fleet.add("other")
    async with pooled(fleet, max_in_flight=1, max_waiting=3) as workers:
        ticket = await workers.checkout(LLAMA)
        with pytest.raises(NoMatch, match="max_in_flight"):
            await workers.checkout(LLAMA, timeout=0.001)
        first, quitter, last = [await queued(workers.checkout(LLAMA, key=key)) for key in ("a", None, None)]
        assert workers.waiting == {"llama": 3}
        assert [each.value for each in _waiting(None) if each.attributes == {"model": "llama"}] == [3]
        with pytest.raises(QueueFull, match="llama"):
            await workers.checkout(LLAMA)
        (await workers.checkout(Selector(model="other"))).release()
        ticket.release()
        with pytest.raises(NoMatch):  # A newcomer can't take the room.
            await workers.checkout(LLAMA, timeout=0)
        (await first).release()
        await asyncio.sleep(0)
        quitter.cancel()  # Just as it has been served.
        ticket = await last
        assert workers.in_flight == {name: 1} and workers.waiting == {}
        assert [each.value for each in _waiting(None) if each.attributes == {"model": "llama"}] == [0]
        left_behind = await queued(workers.checkout(LLAMA))
    with pytest.raises(Closed):
        await left_behind


async def test_a_strict_key_waits_for_its_own_worker_and_holds_up_nobody(fleet):
    names = {fleet.add("llama"), fleet.add("llama")}
    async with pooled(fleet, max_in_flight=1) as workers:
        own, spilled = await workers.checkout(key="a"), await workers.checkout(affinity="a")
        assert {own.worker.name, spilled.worker.name} == names
        strict, anyone = await queued(workers.checkout(key="a")), await queued(workers.checkout())
        spilled.release()
        assert (await anyone).worker == spilled.worker and not strict.done()
        own.release()
        assert (await strict).worker == own.worker


async def test_full_workers_dont_push_their_traffic_onto_a_canary(fleet):
    fleet.declare("llama", splits={"taint=canary": 5})
    canary, counts = fleet.add("llama", taints=["canary"]), Counter()
    fleet.add("llama")

    async def request():
        async with workers.acquire() as ticket:
            counts[ticket.worker.name] += 1
            assert workers.in_flight[ticket.worker.name] <= 2
            await asyncio.sleep(0)

    async with pooled(fleet, max_in_flight=2) as workers:
        await asyncio.gather(*(request() for _ in range(400)))
    assert 18 <= counts[canary] <= 22


async def test_an_unknown_model_is_told_from_one_with_no_worker_now(fleet):
    fleet.declare("parked")
    fleet.cordon(fleet.add(ModelCard(name="cordoned", aliases=["alias"]), adapters=["sql"]))
    fleet.add("elsewhere", labels={"rack": "r1"})
    died = fleet.add("died")
    async with pooled(fleet) as workers:
        fleet.remove(died)
        with pytest.raises(UnknownModel, match="typo"), anyio.fail_after(30):
            await workers.checkout(Selector(model="typo"), timeout=600)
        with pytest.raises(UnknownModel):
            select(fleet.current, Selector(model="typo"))

        async def refusal(model):
            with pytest.raises(NoMatch) as raised:
                await workers.checkout(Selector(model=model, labels={"rack": "r7"}))
            return raised.type

        for model in ("parked", "cordoned", "alias", "sql", "elsewhere", "died"):
            assert await refusal(model) is NoMatch
        fleet.disconnect()
        assert await refusal("typo") is NoMatch
        fleet.reconnect()

        woken = await queued(workers.checkout(Selector(model="parked"), timeout=30))
        assert workers.waiting == {"parked": 1}
        name = fleet.add("parked")
        assert (await woken).worker.name == name


async def test_acquire_waits_for_a_model_that_is_not_registered_yet(fleet):
    async def request():
        async with workers.acquire(LLAMA, timeout=30) as ticket:
            return ticket.worker.name

    async with pooled(fleet) as workers:
        early = await queued(request())
        assert fleet.add("llama") == await early


@pytest.mark.parametrize("library", ["aiohttp", "httpx"])
async def test_a_worker_that_refuses_connections_costs_one_retry(fleet, library):
    tried = Counter()

    async def send(ticket):
        tried[ticket.worker.name] += 1
        if library == "httpx":
            return (await client.get(f"{ticket.client}/v1/models")).status_code
        async with client.get(f"{ticket.client}/v1/models") as answer:
            return answer.status

    client = aiohttp.ClientSession() if library == "aiohttp" else httpx.AsyncClient(verify=False, trust_env=False)
    async with StandIn().listening() as engine, client:
        dead, alive = fleet.add("llama", url=f"http://127.0.0.1:{free_port()}"), fleet.add("llama", url=engine.url)
        async with pooled(fleet) as workers:
            assert [await workers.call(send) for _ in range(6)] == [200] * 6
            assert tried == {dead: 1, alive: 6} and workers.in_flight == {}
            fleet.remove(alive)
            with pytest.raises(WorkerLost, match="connection failed"):
                await workers.call(send, attempts=2)
            assert tried[dead] == 3


async def test_only_the_workers_own_faults_count_against_it(fleet):
    fleet.add("llama")
    fleet.add("llama")

    async def fail(error):
        raise error

    def spread():
        return len({workers.pick().name for _ in range(4)})

    async with pooled(fleet) as workers:
        with pytest.raises(KeyError):
            await workers.call(lambda _: fail(KeyError()))
        for _ in range(2):
            with pytest.raises(ConnectionResetError):
                async with workers.acquire(key="a"):
                    raise ConnectionResetError  # As when the gateway's own client hangs up.
        for left in (2, 1):  # A kept connection can break once.
            assert spread() == 2
            with pytest.raises(WorkerLost):
                await workers.call(lambda _: fail(ConnectionResetError()), key="a", attempts=1)
            assert spread() == left
    async with pooled(fleet) as workers:
        with pytest.raises(ConnectionRefusedError):
            async with workers.acquire():
                raise ConnectionRefusedError
        assert spread() == 1 and workers.in_flight == {}


async def test_a_retry_leaves_its_split_and_can_be_asked_for(fleet):
    fleet.declare("llama", splits={"taint=canary": 99})
    canary, stable = fleet.add("llama", taints=["canary"]), fleet.add("llama")

    async def send(ticket):
        if ticket.worker.name == canary:
            raise WorkerLost(ticket.worker, "it answered 503")
        return "answer"

    async with pooled(fleet) as workers:
        ticket, answer = await workers.start(send, attempts=2, affinity="a")
        assert (ticket.worker.name, answer, workers.in_flight) == (stable, "answer", {stable: 1})


def half(fleet, role, zone, enforcement="required", endpoint="default"):
    config = RuntimeConfig(
        topology_domains={"zone": zone},
        kv_transfer_domain=enforcement and "zone",
        kv_transfer_enforcement=enforcement,
        kv_transfer_preferred_weight=0.9 if enforcement == "preferred" else None,
    )
    return fleet.add(ModelCard(name="llama", worker_type=role, runtime_config=config), endpoint=f"{endpoint}.{role}.x")


async def pairs(workers, count=12, **options):
    found = set()
    for number in range(count):
        tickets = await workers.checkout_pair(LLAMA, **{name: str(number) for name in options})
        found.add(tuple(ticket.worker.name for ticket in tickets))
        for ticket in tickets:
            ticket.release()
    return found


@pytest.mark.parametrize("enforcements", [("required", None), (None, "required")])
async def test_a_pair_stays_within_a_required_domain(fleet, enforcements):
    of_prefill, of_decode = enforcements
    prefill = half(fleet, "prefill", "a", of_prefill)
    half(fleet, "decode", "b", of_decode)
    half(fleet, "decode", "a", of_decode, endpoint="another-namespace")
    async with pooled(fleet) as workers:
        assert "kv_transfer_domain" in models(fleet.current)[1].lacks[0]
        with pytest.raises(NoMatch, match="kv_transfer_domain"):
            await workers.checkout_pair(LLAMA)
        decode = half(fleet, "decode", "a", of_decode)
        half(fleet, "prefill", "c", of_prefill)
        assert models(fleet.current)[1].ready
        assert await pairs(workers) == await pairs(workers, key=1) == {(prefill, decode)}


async def test_a_preferred_domain_is_left_when_it_has_no_decode_worker(fleet):
    prefill = half(fleet, "prefill", "a", "preferred")
    near, far = (half(fleet, "decode", zone, "preferred") for zone in "ab")
    async with pooled(fleet) as workers:
        assert await pairs(workers) == {(prefill, near)}
        fleet.remove(near)
        assert await pairs(workers) == {(prefill, far)} and models(fleet.current)[0].ready


async def test_a_pair_waits_for_room_on_both_and_holds_neither(fleet):
    prefill, decode = half(fleet, "prefill", "a"), half(fleet, "decode", "a")
    async with pooled(fleet, max_in_flight=1) as workers:
        first, second = await workers.checkout_pair(LLAMA)
        first.release()
        waiting = await queued(workers.checkout_pair(LLAMA))
        assert workers.in_flight == {decode: 1}
        second.release()
        assert [ticket.worker.name for ticket in await waiting] == [prefill, decode]


async def test_bad_arguments_are_named(fleet):
    for options in ({"max_in_flight": 0}, {"max_waiting": -1}, {"max_in_flight": 1.5}):
        with pytest.raises(InvalidInput, match=next(iter(options))):
            async with pooled(fleet, **options):
                pass
    async with pooled(fleet) as workers:
        for options in ({"key": "a", "affinity": "b"}, {"affinity": 7}):
            with pytest.raises(InvalidInput, match="affinity"):
                await workers.checkout(**options)
    with pytest.raises(TypeError, match="'lables'"):
        fleet.add("llama", lables={})
    with pytest.raises(InvalidInput, match="more than 100"):
        fleet.declare("llama", splits={"taint=a": 60, "taint=b": 60})


async def test_a_fleet_in_memory_serves_scopes_broadcasts_outages_and_other_threads(fleet):
    async def call(worker):
        return worker.url

    near, _ = fleet.add("llama", url="http://near"), fleet.add("llama", endpoint="far.backend.generate")
    async with watch(fleet, "default") as watched:
        assert (await broadcast(watched, call)).values == {near: "http://near"}
        await to_thread.run_sync(fleet.cordon, near, "ECC errors")
        assert watched.current.excluded[near].reason == "ECC errors"
        fleet.disconnect()
        fleet.uncordon(near)
        assert watched.current.status == "stale" and not watched.current.workers
        fleet.reconnect()
        assert watched.current.status == "live" and list(watched.current.workers) == [near]


async def test_a_scoped_watch_on_a_fleet_in_memory_has_the_very_first_change(fleet):
    async with watch(fleet, "default", LLAMA) as watched:
        name = fleet.add("llama")
        assert list(watched.current.workers) == [name]


async def test_a_fleet_in_memory_wakes_watches_on_several_loops(fleet):
    with start_blocking_portal() as portal:
        async with watch(fleet) as near:
            with portal.wrap_async_context_manager(watch(fleet)) as far:
                woken = portal.start_task_soon(far.wait_for, lambda snapshot: snapshot.workers)
                portal.call(wait_all_tasks_blocked)
                name = fleet.add("llama")
                try:
                    assert list(woken.result(PATIENCE).workers) == list(near.current.workers) == [name]
                finally:
                    woken.cancel()


async def test_a_pair_avoids_a_zone_whose_decode_worker_is_skipped(fleet):
    a, b = ((half(fleet, "prefill", zone, "required"), half(fleet, "decode", zone, "required")) for zone in "ab")
    async with pooled(fleet) as workers:
        workers.report_down(a[1], 60)
        assert await pairs(workers) == await pairs(workers, key=1) == {b}
        workers.report_down(b[0], 60)
        assert await pairs(workers, 1) == {b}


@pytest.mark.parametrize("skipped", [0, 1])
async def test_the_only_pair_is_taken_though_half_of_it_is_skipped(fleet, skipped):
    pair = half(fleet, "prefill", "a", None), half(fleet, "decode", "a", "required")
    half(fleet, "prefill", "b", None), half(fleet, "decode", "c", "required")
    async with pooled(fleet) as workers:
        workers.report_down(pair[skipped], 60)
        assert await pairs(workers) == {pair}


async def test_a_split_of_nothing_takes_what_failed_on_all_others(fleet):
    fleet.declare("llama", splits={"taint=spare": 0})
    broken, spare = fleet.add("llama"), fleet.add("llama", taints=["spare"])

    async def send(ticket):
        if ticket.worker.name == broken:
            raise WorkerLost(ticket.worker, "it answered 503")
        return ticket.worker.name

    async with pooled(fleet) as workers:
        assert await workers.call(send, attempts=2) == spare


async def test_a_key_leaves_a_worker_that_refuses_it_while_older_streams_go_on(fleet):
    fleet.add("llama"), fleet.add("llama")
    async with pooled(fleet) as workers:
        older = await workers.checkout(key="session")

        async def send(ticket):
            await older.run(anyio.sleep(0))
            if ticket.worker == older.worker:
                raise WorkerLost(ticket.worker, "it answered 503")
            return ticket.worker

        assert await workers.call(send, key="session") != older.worker


async def test_aliases_and_adapters_wait_in_their_models_queue(fleet):
    name = fleet.add(ModelCard(name="llama", aliases=["chat"]), adapters=["sql"])
    chat, sql = Selector(model="chat"), Selector(model="sql")
    async with pooled(fleet, max_in_flight=1, max_waiting=2) as workers, workers.acquire():
        first = await queued(workers.checkout(chat, timeout=60))
        fleet.cordon(name)
        second = await queued(workers.checkout(sql, timeout=60))
        assert workers.waiting == {"llama": 2}
        with pytest.raises(QueueFull):
            await workers.checkout(LLAMA, timeout=60)
        first.cancel(), second.cancel()


async def test_a_pool_without_a_queue_takes_its_first_requests(fleet):
    fleet.add("llama")
    async with watch(fleet) as watched, pool(watched, str, max_in_flight=2, max_waiting=0, close_timeout=0) as workers:
        outcomes = await asyncio.gather(*(workers.checkout() for _ in range(3)), return_exceptions=True)
        assert [type(each) for each in outcomes] == [Ticket, Ticket, QueueFull]


async def test_a_name_in_place_of_a_selector_and_a_bad_time_are_named(fleet):
    name = fleet.add("llama")
    with pytest.raises(TypeError, match="Selector"):
        select(fleet.current, "llama")
    with pytest.raises(TypeError, match="Selector"):
        async with pooled(fleet, where="llama"):
            pass
    async with pooled(fleet) as workers:
        with pytest.raises(TypeError, match="Selector"):
            await workers.checkout("llama")
        with pytest.raises(InvalidInput, match="timeout"):
            await workers.checkout(timeout="5")
        with pytest.raises(InvalidInput, match="seconds"):
            workers.report_down(name, float("nan"))


async def test_clean_ups_run_once_and_before_the_client_closes_though_the_pool_ends_first(fleet):
    fleet.add("llama")
    ended = []
    async with pooled(fleet, close=lambda _: ended.append("client")) as workers:
        idle, busy, done = tickets = [await workers.checkout() for _ in range(3)]
        for ticket in tickets:
            ticket.on_release(lambda: ended.append("ticket"))
        reading = await queued(busy.run(anyio.sleep_forever()))
        done.release()
    with pytest.raises(Closed, match="pool closed"):
        await reading
    idle.release()
    assert ended == ["ticket"] * 3 + ["client"]


async def test_a_socket_that_ends_early_is_a_lost_worker(fleet):
    fleet.add("llama")
    (reader := asyncio.StreamReader()).feed_eof()
    async with pooled(fleet) as workers:
        with pytest.raises(WorkerLost, match="IncompleteReadError"):
            await workers.call(lambda _: reader.readexactly(1))
