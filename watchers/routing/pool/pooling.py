"""A pool that keeps one client for each routable worker, and follows the fleet."""

import asyncio
import inspect
import itertools
import math
import random
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Generic, TypeVar, get_args

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background, gather
from rollbook.discovery._support.telemetry import log
from rollbook.discovery.errors import Closed, InvalidInput

from ...fleet.entries import Worker, group_name_of
from ...fleet.index import matching
from ...fleet.selector import ANY, Selector
from ...watching import Watch
from ..selection import NoMatch, no_match
from .balancer import Balancer, Strategy
from .factory import ClientFactory, Factory
from .loss_rule import Identity, loss_of
from .worker_client import Ticket, WorkerClient, WorkerLost

C = TypeVar("C")
Chore = Callable[[WorkerClient[C]], Coroutine[Any, Any, None]]

# How long `acquire` waits for clients that are still being made, unless told otherwise.
CONNECT_WAIT = 10.0
_CHORES_PER_TURN = 100
_MOST_BALANCERS = 1024


class Pool(Generic[C]):
    """One client for each routable worker that matches.

    Every pick reads the watch's newest snapshot first, so no request goes to a worker that the watch has
    dropped. A request on a worker that leaves in order runs to its end. One on a worker that dies is cancelled.
    """

    def __init__(
        self,
        fleet: Watch,
        factory: ClientFactory[C],
        where: Selector,
        strategy: Strategy,
        on_lost: Callable[[Ticket[C]], object] | None,
        drained_grace: float,
    ) -> None:
        self._fleet, self._where, self._strategy, self._on_lost = fleet, where, strategy, on_lost
        self._factory, self._drained_grace = factory, drained_grace
        self._seen = fleet.current
        self._serving: dict[str, WorkerClient[C]] = {}
        self._retired: dict[str, set[WorkerClient[C]]] = {}
        self._finishing: dict[str, set[WorkerClient[C]]] = {}  # The retired that have requests, by group.
        self._chores: asyncio.Queue[tuple[Chore[C], WorkerClient[C]]] = asyncio.Queue()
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
        return {name: member.made[0] for name, member in self._serving.items() if member.made}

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
        member = self._pick(where, key, _checked(strategy) if strategy else self._strategy)
        if member is None:
            raise self._nothing_for(where)
        return member.worker

    def report_load(self, worker: Worker | str, load: float) -> None:
        """Requests that the worker has from elsewhere. It counts until the next report."""
        if not 0 <= load < math.inf:
            raise InvalidInput(f"a load is {load}; it must be a finite number, 0 or more")
        if member := self._serving.get(_name(worker)):
            member.report_load(load)

    def report_down(self, worker: Worker | str, seconds: float = 5) -> None:
        """Skip the worker for a while, unless no other matches."""
        member = self._serving.get(_name(worker))
        if member and member.made:
            self._withhold(member)
            self._down[member] = asyncio.get_running_loop().call_later(seconds, self._offer, member)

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
        members = [member for member in self._matching(where) if member.made]
        weighing = replace(where, prefer={**self._where.prefer, **where.prefer})
        if not (balancer := Balancer(weighing, (member for member in members if member not in self._down))):
            self._balancers.pop(where, None)  # Requests for unknown models must not fill the cache.
            return Balancer(weighing, random.sample(members, len(members)))
        if len(self._balancers) >= _MOST_BALANCERS:
            del self._balancers[next(iter(self._balancers))]
        self._balancers[where] = balancer
        return balancer

    def _matching(self, where: Selector) -> list[WorkerClient[C]]:
        names = matching(self._seen, where) if where.narrows else self._serving
        return [self._serving[name] for name in sorted(names) if name in self._serving]

    def _nothing_for(self, where: Selector) -> NoMatch:
        if members := self._matching(where):
            name, failure = members[0].worker.name, members[0].failure
            cause = f"the factory raised {type(failure).__name__}" if failure else "it is still being made"
            error = NoMatch(f"{len(members)} matching workers have no client; for {name}, {cause}")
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
                if member := self._pick(where, key, strategy):
                    return member
        raise self._nothing_for(where)

    def _catch_up(self) -> None:
        older, self._seen = self._seen, self._fleet.current
        changes = self._seen.changes_since(older)
        finishing = {member for name in changes.groups for member in self._finishing.get(name, ())}
        names = changes.entries().keys() - changes.groups.keys()
        for name, group in changes.groups.items():  # It can restart between two snapshots, and stay ready.
            if group and group.ready and name in older.groups and older.groups[name].incarnation != group.incarnation:
                names.update(group.members)
        for name in names:
            finishing.update(self._retired.get(name, ()))
            self._follow(name, self._seen.workers.get(name))
        for member in finishing:
            self._judge_requests(member, self._drained_grace)
        self._changed.set(None)

    def _follow(self, name: str, worker: Worker | None) -> None:
        member = self._serving.get(name)
        if worker is None or self._closed or not self._where.matches(worker):
            if member:
                self._retire(member)
            return
        identity = Identity.of(worker, self._seen)
        if member and member.identity == identity:
            member.worker = worker
            if member.made and member not in self._down:
                self._offer(member)
            return
        if member:
            self._retire(member)
        self._serving[name] = WorkerClient(worker, identity)
        self._chores.put_nowait((self._make_client, self._serving[name]))

    def _retire(self, member: WorkerClient[C]) -> None:
        member.retire()
        del self._serving[member.worker.name]
        self._retired.setdefault(member.worker.name, set()).add(member)
        self._withhold(member)
        self._close_if_finished(member)
        if member.tickets:
            self._finishing.setdefault(group_name_of(member.worker), set()).add(member)
            self._judge_requests(member, grace=0)

    def _judge_requests(self, member: WorkerClient[C], grace: float) -> None:
        if not member.tickets:
            return
        if loss := loss_of(member.worker.name, member.identity, self._seen, self._fleet.where.narrows):
            member.fail(partial(WorkerLost, member.worker, loss.cause), 0 if loss.is_failure else grace)
        else:
            member.reprieve()

    def _offer(self, member: WorkerClient[C]) -> None:
        self._down.pop(member, None)
        for balancer in self._balancers.values():
            balancer.update(member)
        self._changed.set(None)

    def _withhold(self, member: WorkerClient[C]) -> None:
        if timer := self._down.pop(member, None):
            timer.cancel()
        for balancer in self._balancers.values():
            balancer.discard(member)

    async def _keep_up(self) -> None:
        async for _ in self._fleet:
            self._catch_up()

    async def _do_chores(self, tasks: TaskGroup) -> None:
        """A few at a time, so that a large group that comes or goes doesn't hold the event loop."""
        for count in itertools.count(1):
            chore, member = await self._chores.get()
            tasks.start_soon(chore, member)
            if count % _CHORES_PER_TURN == 0:
                await checkpoint()

    async def _make_client(self, member: WorkerClient[C]) -> None:
        await member.make(self._factory, partial(self._changed.set, None))
        if member.retired:
            self._close_if_finished(member)
        else:
            self._offer(member)

    def _close_if_finished(self, member: WorkerClient[C]) -> None:
        if member.is_finished:
            self._chores.put_nowait((self._close_client, member))

    async def _close_client(self, member: WorkerClient[C]) -> None:
        await member.close(self._factory)
        _discard(self._retired, member.worker.name, member)
        _discard(self._finishing, group_name_of(member.worker), member)
        self._changed.set(None)

    async def _close_the_rest(self) -> None:
        """The clients whose requests outlasted the pool."""
        with anyio.CancelScope(shield=True):
            await gather([partial(self._close_client, each) for some in self._retired.values() for each in some])

    async def _close(self, timeout: float) -> None:
        self._closed = True
        self._balancers.clear()
        for member in list(self._serving.values()):
            self._retire(member)
        self._changed.set(None)
        try:
            with anyio.move_on_after(timeout):
                await self._changed.until(lambda _: not self._retired)
        finally:
            for members in self._retired.values():
                for member in members:
                    member.fail(
                        partial(Closed, f"the pool closed while a request to {member.worker.name} was in flight")
                    )


class _Acquisition(Generic[C]):
    __slots__ = ("_member", "_pool", "_request", "_ticket")

    def __init__(
        self, pool: Pool[C], where: Selector, key: str | bytes | None, strategy: Strategy, timeout: float | None
    ) -> None:
        self._pool, self._request = pool, (where, key, strategy, timeout)

    async def __aenter__(self) -> Ticket[C]:
        self._member = self._pool._pick(*self._request[:3]) or await self._pool._wait(*self._request)
        self._ticket = self._member.bind()
        self._ticket._scope.__enter__()
        return self._ticket

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        ticket = self._ticket
        try:
            was_ended = ticket._scope.__exit__(kind, error, trace)
            if isinstance(ticket.error, WorkerLost) and error is not None and self._pool._on_lost:
                await _clean_up(self._pool._on_lost, ticket)
        finally:
            self._member.release(ticket)
            if self._member.retired:
                self._pool._close_if_finished(self._member)
        if was_ended and ticket.error:
            raise ticket.error from None


async def _clean_up(on_lost: Callable[[Ticket[C]], object], ticket: Ticket[C]) -> None:
    try:
        if inspect.isawaitable(result := on_lost(ticket)):
            await result
    except Exception:
        log.exception("a pool's on_lost callback failed")


def _discard(sets: dict[str, set[WorkerClient[C]]], key: str, member: WorkerClient[C]) -> None:
    if member in sets.get(key, ()):
        sets[key].remove(member)
        if not sets[key]:
            del sets[key]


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
    drained_grace: float = 30,
) -> AsyncIterator[Pool[C]]:
    """Keep a client, made by `factory(worker)`, for each routable worker that matches.

    A factory that is not `async def` runs in a thread. ClientFactory are closed by `close(client)`, or else by
    their own `aclose` or `close`. `on_lost(ticket)` runs for each request that fails with its worker.
    Leaving the block waits up to `close_timeout` seconds for requests in flight. When a drained worker goes,
    its requests get `drained_grace` seconds more, since their last answers may still be on their way.
    """
    workers = Pool(fleet, ClientFactory(factory, close), where, _checked(strategy), on_lost, drained_grace)
    try:
        async with background() as tasks:
            tasks.start_soon(workers._keep_up)
            tasks.start_soon(workers._do_chores, tasks)
            try:
                yield workers
            finally:
                await workers._close(close_timeout)
    finally:
        await workers._close_the_rest()
