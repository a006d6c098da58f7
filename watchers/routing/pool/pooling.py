"""A pool that keeps one client for each routable worker, and follows the fleet."""

import asyncio
import inspect
import math
import random
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Generic, TypeVar, get_args

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.discovery._support.telemetry import log
from rollbook.discovery.errors import Closed, InvalidInput

from ...fleet.entries import Verdict, Worker, state_of
from ...fleet.index import matching
from ...fleet.selector import ANY, Selector
from ...watching import Watch
from ..selection import NoMatch, no_match
from .balancer import Balancer, Strategy
from .factory import ClientFactory, Factory
from .loss_rule import cause_of_death
from .worker_client import Ticket, WorkerClient, WorkerLost

C = TypeVar("C")

# How long `acquire` waits for clients that are still being made, unless told otherwise.
CONNECT_WAIT = 10.0
# A drained worker can be gone while its last answers are still being read.
DRAINED_GRACE = 30.0
_MOST_BALANCERS = 1024


class Pool(Generic[C]):
    def __init__(
        self, fleet: Watch, where: Selector, strategy: Strategy, on_lost: Callable[[Ticket[C]], object] | None
    ) -> None:
        self._fleet, self._where, self._strategy, self._on_lost = fleet, where, strategy, on_lost
        self._seen = fleet.current
        self._serving: dict[str, WorkerClient[C]] = {}
        self._retired: dict[str, set[WorkerClient[C]]] = {}
        self._unstarted: Latest[deque[WorkerClient[C]]] = Latest(deque())
        self._down: dict[WorkerClient[C], asyncio.TimerHandle] = {}
        self._balancers: dict[Selector, Balancer[WorkerClient[C]]] = {}
        self._changed = Latest(None)
        self._closed = False
        for name, worker in matching(self._seen, where).items():
            self._follow(name, worker)

    @property
    def clients(self) -> Mapping[str, C]:
        """The clients that take requests now, by worker name."""
        self._catch_up()
        return {name: slot.made[0] for name, slot in self._serving.items() if slot.made}

    def acquire(
        self,
        where: Selector = ANY,
        *,
        key: str | bytes | None = None,
        strategy: Strategy | None = None,
        timeout: float | None = None,
    ) -> "_Acquisition[C]":
        """`async with` this binds a request to a worker, and gives a `Ticket` with its `client`.

        With `key`, equal keys get the same worker. With `timeout`, it waits that long for a worker to
        match, and without it raises `NoMatch` at once. If the worker dies, the block is cancelled and
        `WorkerLost` is raised.
        """
        return _Acquisition(self, where, key, _checked(strategy) if strategy else self._strategy, timeout)

    def pick(
        self, where: Selector = ANY, *, key: str | bytes | None = None, strategy: Strategy | None = None
    ) -> Worker:
        """The worker that `acquire` would take, with nothing bound to it."""
        slot = self._pick(where, key, _checked(strategy) if strategy else self._strategy)
        if slot is None:
            raise self._nothing_for(where)
        return slot.worker

    def report_load(self, worker: Worker | str, load: float) -> None:
        """Requests that the worker has from elsewhere. It counts until the next report."""
        if not 0 <= load < math.inf:
            raise InvalidInput(f"a load is {load}; it must be a finite number, 0 or more")
        if slot := self._serving.get(_name(worker)):
            slot.reported, slot.load = load, len(slot.tickets) + load

    def report_down(self, worker: Worker | str, seconds: float = 5) -> None:
        """Skip the worker for a while, unless no other matches."""
        slot = self._serving.get(_name(worker))
        if slot and slot.made:
            self._withhold(slot)
            self._down[slot] = asyncio.get_running_loop().call_later(seconds, self._offer, slot)

    def _pick(self, where: Selector, key: str | bytes | None, strategy: Strategy) -> WorkerClient[C] | None:
        if self._fleet.current is not self._seen:
            self._catch_up()
        if self._closed:
            raise Closed("the pool is closed")
        balancer = self._balancers.get(where) or self._open_balancer(where)
        if not balancer:
            return None
        return balancer.pick(strategy) if key is None else balancer.sticky(key)

    def _open_balancer(self, where: Selector) -> Balancer[WorkerClient[C]]:
        slots = [slot for slot in self._matching(where) if slot.made]
        weighing = replace(where, prefer={**self._where.prefer, **where.prefer})
        if not (balancer := Balancer(weighing, (slot for slot in slots if slot not in self._down))):
            self._balancers.pop(where, None)  # Requests for unknown models must not fill the cache.
            return Balancer(weighing, random.sample(slots, len(slots)))
        if len(self._balancers) >= _MOST_BALANCERS:
            del self._balancers[next(iter(self._balancers))]
        self._balancers[where] = balancer
        return balancer

    def _matching(self, where: Selector) -> list[WorkerClient[C]]:
        names = matching(self._seen, where) if where.narrows else self._serving
        return [self._serving[name] for name in sorted(names) if name in self._serving]

    def _nothing_for(self, where: Selector) -> NoMatch:
        if slots := self._matching(where):
            name, failure = slots[0].worker.name, slots[0].failure
            cause = f"the factory raised {type(failure).__name__}" if failure else "it is still being made"
            error = NoMatch(f"{len(slots)} matching workers have no client; for {name}, {cause}")
            error.__cause__ = failure
            return error
        return no_match(self._seen, self._where, where)

    async def _wait(
        self, where: Selector, key: str | bytes | None, strategy: Strategy, timeout: float | None
    ) -> WorkerClient[C]:
        changes = self._changed.reader()
        with anyio.move_on_after(CONNECT_WAIT if timeout is None else timeout):
            while timeout is not None or any(not each.failure for each in self._matching(where)):
                await changes.next()
                if slot := self._pick(where, key, strategy):
                    return slot
        raise self._nothing_for(where)

    def _catch_up(self) -> None:
        older, self._seen = self._seen, self._fleet.current
        changes = self._seen.changes_since(older)
        for name in changes.entries().keys() - changes.groups.keys():
            self._follow(name, self._seen.get(name))
        self._changed.set(None)

    def _follow(self, name: str, verdict: Verdict | None) -> None:
        wanted = verdict if isinstance(verdict, Worker) and self._where.matches(verdict) and not self._closed else None
        drained = set(self._retired.get(name, ()))
        if slot := self._serving.get(name):
            if wanted and (wanted.url, wanted.incarnation) == (slot.worker.url, slot.worker.incarnation):
                slot.worker = wanted
                if slot.made and slot not in self._down:
                    self._offer(slot)
            else:
                self._retire(slot)
        for each in self._retired.get(name, ()):
            if cause := cause_of_death(each.worker, self._seen, self._fleet.where.narrows):
                left_in_order = each in drained and (verdict is None or state_of(verdict) != "unhealthy")
                each.fail(partial(WorkerLost, each.worker, cause), DRAINED_GRACE if left_in_order else 0)
        if wanted and name not in self._serving:
            self._serving[name] = WorkerClient(wanted)
            self._unstarted.value.append(self._serving[name])
            self._unstarted.set(self._unstarted.value)

    def _retire(self, slot: WorkerClient[C]) -> None:
        del self._serving[slot.worker.name]
        self._retired.setdefault(slot.worker.name, set()).add(slot)
        self._withhold(slot)
        slot.retire()

    def _offer(self, slot: WorkerClient[C]) -> None:
        self._down.pop(slot, None)
        for balancer in self._balancers.values():
            balancer.update(slot)
        self._changed.set(None)

    def _withhold(self, slot: WorkerClient[C]) -> None:
        if timer := self._down.pop(slot, None):
            timer.cancel()
        for balancer in self._balancers.values():
            balancer.discard(slot)

    async def _keep_up(self) -> None:
        async for _ in self._fleet:
            self._catch_up()

    async def _start_slots(self, tasks: TaskGroup, clients: ClientFactory[C]) -> None:
        async def live(slot: WorkerClient[C]) -> None:
            await slot.live(clients, self._offer, partial(self._changed.set, None))
            self._retired[slot.worker.name].discard(slot)
            if not self._retired[slot.worker.name]:
                del self._retired[slot.worker.name]
            self._changed.set(None)

        while True:
            unstarted = await self._unstarted.until(len)
            for _ in range(min(len(unstarted), 100)):
                tasks.start_soon(live, unstarted.popleft())
            await checkpoint()

    async def _close(self, timeout: float) -> None:
        self._closed = True
        self._balancers.clear()
        for slot in list(self._serving.values()):
            self._retire(slot)
        self._changed.set(None)
        try:
            with anyio.move_on_after(timeout):
                await self._changed.until(lambda _: not self._retired)
        finally:
            for slots in self._retired.values():
                for slot in slots:
                    slot.fail(partial(Closed, f"the pool closed while a request to {slot.worker.name} was in flight"))


class _Acquisition(Generic[C]):
    __slots__ = ("_pool", "_request", "_slot", "_ticket")

    def __init__(
        self, pool: Pool[C], where: Selector, key: str | bytes | None, strategy: Strategy, timeout: float | None
    ) -> None:
        self._pool, self._request = pool, (where, key, strategy, timeout)

    async def __aenter__(self) -> Ticket[C]:
        self._slot = self._pool._pick(*self._request[:3]) or await self._pool._wait(*self._request)
        self._ticket = self._slot.bind()
        self._ticket.scope.__enter__()
        return self._ticket

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        ticket = self._ticket
        try:
            was_ended = ticket.scope.__exit__(kind, error, trace)
            if isinstance(ticket.error, WorkerLost) and error is not None and self._pool._on_lost:
                await _clean_up(self._pool._on_lost, ticket)
        finally:
            self._slot.release(ticket)
        if was_ended and ticket.error:
            raise ticket.error from None


async def _clean_up(on_lost: Callable[[Ticket[C]], object], ticket: Ticket[C]) -> None:
    try:
        if inspect.isawaitable(result := on_lost(ticket)):
            await result
    except Exception:
        log.exception("a pool's on_lost callback failed")


def _name(worker: Worker | str) -> str:
    return worker if isinstance(worker, str) else worker.name


def _checked(strategy: Strategy) -> Strategy:
    if strategy not in _STRATEGIES:
        raise InvalidInput(f"the strategy {strategy!r} is not one of {', '.join(_STRATEGIES)}")
    return strategy


_STRATEGIES = get_args(Strategy)


@asynccontextmanager
async def pool(
    fleet: Watch,
    factory: Factory[C],
    where: Selector = ANY,
    *,
    strategy: Strategy = "least_in_flight",
    close: Callable[[C], object] | None = None,
    on_lost: Callable[[Ticket[C]], object] | None = None,
    close_timeout: float = 30,
) -> AsyncIterator[Pool[C]]:
    """Keep a client, made by `factory(worker)`, for each routable worker that matches.

    A factory that is not `async def` runs in a thread. ClientFactory are closed by `close(client)`, or else by
    their own `aclose` or `close`. `on_lost(ticket)` runs for each request that fails with its worker.
    Leaving the block waits up to `close_timeout` seconds for requests in flight.
    """
    workers = Pool(fleet, where, _checked(strategy), on_lost)
    async with background() as tasks:
        tasks.start_soon(workers._keep_up)
        tasks.start_soon(workers._start_slots, tasks, ClientFactory(factory, close))
        try:
            yield workers
        finally:
            await workers._close(close_timeout)
