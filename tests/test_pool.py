import math
import threading
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

from rollbook.discovery import Closed
from rollbook.discovery._support.tasks import task_group
from rollbook.watchers import Selector, watch
from rollbook.watchers.fleet.selector import ANY
from rollbook.watchers.routing import NoMatch, WorkerLost, pool
from tests.rig.pools import all_made
from tests.rig.records import Offline, card, gone, instance, lifecycle, mark, name, worker, workers
from tests.rig.waiting import eventually


class Client:
    def __init__(self, target):
        self.id, self.closes = target.id, 0

    async def aclose(self):
        self.closes += 1


class Rig:
    """A pool needs only snapshots, so these tests feed it straight from the join."""

    def __init__(self, records):
        self.fleet, self.made = Offline(records), []
        self.write = self.fleet.write

    async def factory(self, target):
        self.made.append(Client(target))
        return self.made[-1]

    @asynccontextmanager
    async def pool(self, factory=None, *args, narrowed_by=ANY, ready=None, **options):
        async with watch(self.fleet, None, narrowed_by) as fleet:
            async with pool(fleet, factory or self.factory, *args, **options) as pooled:
                await eventually(
                    lambda: len(pooled.clients) >= (len(fleet.current.workers) if ready is None else ready)
                )
                yield pooled
        assert all(client.closes == 1 for client in self.made)


def picks(pooled, count, *args, **options):
    return Counter(pooled.pick(*args, **options).id for _ in range(count))


async def test_clients_follow_arrivals_addresses_and_incarnations():
    rig = Rig(worker(1) | lifecycle(1, incarnation="a"))
    async with rig.pool() as pooled:
        for change, clients in [
            (card(1, taints=["a"]), 1),
            (instance(1, transport={"http": "http://moved"}), 2),
            (lifecycle(1, incarnation="b"), 3),
        ]:
            rig.write(change)
            async with pooled.acquire(Selector(taints={"a"})) as ticket:
                assert len(rig.made) == clients and ticket.client is rig.made[-1]
        await eventually(lambda: [client.closes for client in rig.made] == [1, 1, 0])


async def test_a_slow_or_failing_factory_delays_nobody_and_is_retried():
    rig, attempts, release = Rig(workers([1, 2, 3])), Counter(), threading.Event()

    def blocking(target):
        attempts[target.id] += 1
        if target.id == "1":
            release.wait()
        if target.id == "2" and attempts["2"] < 3:
            raise OSError
        rig.made.append(client := Client(target))
        return client

    async with rig.pool(blocking, ready=2) as pooled:
        assert set(picks(pooled, 10)) == {"2", "3"} and attempts["2"] == 3
        rig.write(gone(worker(1)))
        await anyio.wait_all_tasks_blocked()
        release.set()  # Its client arrives when nobody wants it any more.
        await eventually(lambda: len(rig.made) == 3 and rig.made[-1].closes)


@pytest.mark.parametrize("size", [3, 100])
async def test_least_in_flight_spreads_requests_evenly(size):
    async with Rig(workers(range(1, size + 1))).pool() as pooled, AsyncExitStack() as held:
        tickets = [await held.enter_async_context(pooled.acquire()) for _ in range(2 * size)]
        counts = Counter(ticket.worker.id for ticket in tickets)
        assert len(counts) == size and max(counts.values()) <= (2 if size == 3 else 3)


async def test_strategies_and_reported_loads():
    async with Rig(workers([1, 2, 3])).pool() as pooled:
        assert picks(pooled, 30) == picks(pooled, 30, strategy="round_robin") == {"1": 10, "2": 10, "3": 10}
        assert min(picks(pooled, 3000, strategy="random").values()) > 800
        for number, load in [(1, 5), (2, 0.5), (3, 2)]:
            pooled.report_load(name(number), load)
        assert picks(pooled, 10) == {"2": 10}


async def test_preferences_weigh_as_dynamos_do():
    near = Selector(prefer={"near": 1})
    async with Rig(worker(1, taints=["near"]) | worker(2)).pool() as pooled, AsyncExitStack() as held:
        assert picks(pooled, 5, near) == {"1": 5} and picks(pooled, 5, Selector(prefer={"near": -1})) == {"2": 5}
        loaded = Counter([(await held.enter_async_context(pooled.acquire(near))).worker.id for _ in range(300)])
        sticky = Counter(pooled.pick(near, key=str(key)).id for key in range(3000))
        for counts in (
            loaded,
            picks(pooled, 300, near, strategy="round_robin"),
            picks(pooled, 20_000, near, strategy="random"),
        ):
            assert counts["1"] / counts["2"] == pytest.approx(math.exp(math.tanh(1)), rel=0.1)
        assert sticky["1"] > sticky["2"]


async def test_sticky_keys_are_spread_and_few_move():
    rig = Rig(workers(range(1, 11)))
    async with rig.pool() as pooled:
        before = {key: pooled.pick(key=f"user-{key}").id for key in range(5000)}
        assert min(Counter(before.values()).values()) > 250
        rig.write(worker(11) | gone(worker(3)))
        await eventually(lambda: name(11) in pooled.clients)
        moved = {(was, now) for key, was in before.items() if (now := pooled.pick(key=f"user-{key}").id) != was}
        assert moved and all(was == "3" or now == "b" for was, now in moved)


async def test_keys_map_as_in_every_release_however_the_fleet_came_to_be():
    rig, leavers = Rig(worker(40)), gone(workers([*range(8, 30), 40]))
    async with rig.pool() as pooled:
        for change in (workers(range(1, 4)), workers(range(4, 30)), leavers, gone(worker(7))):
            pooled.pick(key="makes the ring")
            rig.write(change)
            await all_made(rig.fleet.view, pooled)
        owners = "".join(pooled.pick(key=f"user-{key}").id for key in range(40))
        assert owners == "5153633226464464436231145661555123212525"  # As release 0.1.0 gives them.


async def test_acquire_waits_up_to_its_deadline():
    rig = Rig({})
    async with rig.pool() as pooled, task_group() as tasks:
        for timeout in (None, 0.01):
            with pytest.raises(NoMatch, match="none is routable"):
                async with pooled.acquire(timeout=timeout):
                    pass

        async def arrive():
            rig.write(worker(1))

        tasks.start_soon(arrive)
        async with pooled.acquire(timeout=30) as ticket:
            assert ticket.worker.name == name(1)


@pytest.mark.parametrize(
    "change", [lifecycle(1, state="draining"), lifecycle(1, state="paused"), mark(1, cordoned=True), gone(instance(1))]
)
async def test_a_planned_change_lets_requests_finish_and_then_closes_the_client(change):
    rig = Rig(worker(1))
    async with rig.pool() as pooled:
        async with pooled.acquire() as ticket:
            rig.write(change)
            with pytest.raises(NoMatch):
                pooled.pick()
            await anyio.wait_all_tasks_blocked()
            rig.write(gone(worker(1) | change))  # Its last answers may still be on their way.
            await anyio.wait_all_tasks_blocked()
            assert ticket.client.closes == 0
        await eventually(lambda: ticket.client.closes)


@pytest.mark.parametrize(
    "changes",
    [
        [gone(worker(1) | lifecycle(1))],
        [lifecycle(1, state="unhealthy")],
        [lifecycle(1, state="gone")],
        [lifecycle(1, incarnation="new")],
        [lifecycle(1, group={"name": "g", "rank": 0, "size": 2})],
        [mark(1, cordoned=True), lifecycle(1, state="unhealthy")],
        [lifecycle(1, state="draining"), gone(worker(1) | lifecycle(1))],
    ],
)
async def test_a_death_fails_each_bound_request_by_name(changes):
    rig, cleaned = Rig(worker(1) | lifecycle(1)), []

    async def request():
        with pytest.raises(WorkerLost, match=name(1)):
            async with pooled.acquire():
                await anyio.sleep_forever()

    async with rig.pool(on_lost=cleaned.append, drained_grace=0.05) as pooled, task_group() as tasks:
        tasks.start_soon(request)
        tasks.start_soon(request)
        for change in changes:
            await anyio.wait_all_tasks_blocked()
            rig.write(change)
    assert [ticket.worker.name for ticket in cleaned] == [name(1)] * 2


def rank(number, **fields):
    """Rank 1 is headless and has no card, so a narrowed watch doesn't see it."""
    place = {"name": "g", "rank": number, "size": 2, "headless": bool(number)}
    return lifecycle(number, group=place, **fields) | ({} if number else worker(0))


@pytest.mark.parametrize("narrowed_by", [ANY, Selector(model="llama")], ids=["all", "narrowed"])
@pytest.mark.parametrize("before", [{}, mark(0, cordoned=True), rank(1, state="paused")])
@pytest.mark.parametrize("blow", [rank(1, state="unhealthy"), gone(rank(1)), rank(1, incarnation="new")])
async def test_a_request_ends_with_any_member_of_its_group(narrowed_by, before, blow):
    rig = Rig(rank(0) | rank(1))
    async with rig.pool(narrowed_by=narrowed_by, drained_grace=0.01 if "unhealthy" not in str(blow) else 600) as pooled:
        with pytest.raises(WorkerLost, match="its group"), anyio.fail_after(30):
            async with pooled.acquire() as ticket:
                rig.write(before)
                await anyio.wait_all_tasks_blocked()
                assert ticket.error is None
                rig.write(blow)
                await anyio.sleep_forever()


@pytest.mark.parametrize("absent", [0, 1], ids=["itself", "a member of its group"])
async def test_a_cordoned_worker_that_loses_its_lease_and_returns_keeps_its_request(absent):
    rig = Rig(rank(0) | rank(1))
    async with rig.pool(drained_grace=0.05) as pooled, pooled.acquire() as ticket:
        for change in (mark(0, cordoned=True), gone(rank(absent)), rank(absent)):
            rig.write(change)
            assert pooled.clients == {}
        await anyio.sleep(0.1)  # Past the grace.
        assert ticket.error is None


async def test_a_worker_that_stops_matching_is_drained_not_lost():
    blue = Selector(taints={"blue"})
    rig = Rig(worker(1, taints=["blue"]))
    async with rig.pool(None, blue) as pooled, pooled.acquire():
        rig.write(card(1))
        await anyio.wait_all_tasks_blocked()
        assert pooled.clients == {}
    rig = Rig(worker(1, taints=["blue"]))
    async with rig.pool(narrowed_by=blue) as pooled, pooled.acquire():
        rig.write(gone(worker(1)))  # As a narrowed watch shows it.
        await anyio.wait_all_tasks_blocked()
        assert pooled.clients == {}


async def test_a_worker_reported_down_is_skipped_but_never_the_last():
    async with Rig(workers([1, 2])).pool() as pooled:
        pooled.report_down(name(1), seconds=60)
        assert picks(pooled, 10) == {"2": 10}
        pooled.report_down(name(2), seconds=0.05)
        assert set(picks(pooled, 100)) == {"1", "2"}
        await eventually(lambda: picks(pooled, 100) == {"2": 100})


@pytest.mark.parametrize("finishes", [True, False])
async def test_closing_waits_for_work_up_to_its_deadline(finishes):
    rig, outcome = Rig(workers([1, 2])), []

    async def request(task_status):
        try:
            async with pooled.acquire() as ticket:
                task_status.started()
                await (anyio.sleep(0.05) if finishes else anyio.sleep_forever())
                outcome.append(ticket.client.closes)
        except Closed:
            outcome.append("closed")

    async with task_group() as tasks, rig.pool(close_timeout=30 if finishes else 0.05) as pooled:
        await tasks.start(request)
    assert outcome == [0 if finishes else "closed"] and len(rig.made) == 2
    with pytest.raises(Closed):
        pooled.pick()


async def test_a_broken_factory_is_the_cause_of_no_match():
    async def broken(_):
        raise AttributeError("ClientSesion")

    async with Rig(worker(1)).pool(broken, ready=0) as pooled:
        with pytest.raises(NoMatch, match="AttributeError") as refusal:
            async with pooled.acquire():
                pass
    assert str(refusal.value.__cause__) == "ClientSesion"
