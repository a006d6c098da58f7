"""A pool that keeps one client for each routable worker, and follows the fleet."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from types import TracebackType
from typing import Any, Generic, TypeVar, overload

from rollbook.discovery._support.tasks import background
from rollbook.discovery.errors import Closed, InvalidInput

from ...announcing import answering_roll_calls
from ...fleet.entries import Worker
from ...fleet.selector import ANY, Selector
from ...watching import Watch
from ..selection import is_unknown, not_a_selector
from .factory import ClientFactory, Factory
from .pairs import decode_request, prefill_request
from .picker import Picker
from .request import STRATEGIES, Key, Request, Strategy, not_a_strategy
from .roster import Roster
from .sweeper import Sweeper
from .ticket import Cleanup, Issuer, Ticket
from .waiting import Queue
from .worker_client import Binding, WorkerClient, WorkerLost

C = TypeVar("C")
T = TypeVar("T")

# How long a request waits for room, or for a client that is still being made, unless told otherwise.
DEFAULT_WAIT = 10.0
_MAX_WAITING_UNDER_A_CAP = 1000


class Pool(Generic[C]):
    """One client for each routable worker that matches.

    Every pick reads the watch's newest snapshot first, so no request goes to a worker that the watch has
    dropped. A request on a worker that leaves in order runs to its end. One on a worker that dies is cancelled.

    Wherever they are taken: equal values of `key` get the same worker, and equal values of `affinity` do so until
    it is crowded. `timeout` is how long to wait for a worker. Without it, only workers that exist are waited for.
    """

    def __init__(
        self,
        fleet: Watch,
        factory: ClientFactory[C],
        where: Selector,
        strategy: Strategy,
        on_lost: Callable[[Ticket[C]], object] | None,
        drained_grace: float,
        max_in_flight: float,
        max_waiting: float,
    ) -> None:
        self._fleet, self._strategy = fleet, strategy
        self._cap = int(max_in_flight) if max_in_flight < math.inf else 0
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._queue = Queue(self._take, max_waiting)
        self._picker = Picker[C](where, fleet.current, self._queue.serve_soon)
        self._roster = Roster(fleet, self._picker, factory, max_in_flight, drained_grace)
        self._sweeper = Sweeper()
        self._issuer = Issuer(self._take_back, self._picker.blame, on_lost)

    @property
    def clients(self) -> Mapping[str, C]:
        """The clients that take requests now, by worker name."""
        self._roster.catch_up()
        return {name: member.made[0] for name, member in self._picker.serving.items() if member.made}

    @property
    def in_flight(self) -> Mapping[str, int]:
        """The tickets that are out, by worker name, on leaving workers too."""
        return self._roster.in_flight()

    @property
    def waiting(self) -> Mapping[str, int]:
        """The requests that wait, by model. One for an alias or an adapter counts for its model."""
        return dict(self._queue.counts)

    def acquire(
        self,
        where: Selector = ANY,
        *,
        key: Key | None = None,
        affinity: Key | None = None,
        strategy: Strategy | None = None,
        timeout: float | None = None,
    ) -> AbstractAsyncContextManager[Ticket[C], None]:
        """`async with` this binds a request to a worker, and gives a `Ticket` with its `client`.

        If the worker dies, the block is cancelled and `WorkerLost` is raised. The `timeout` also covers a model
        that nobody has registered yet, for a program that starts before its workers.
        """
        request = self._request(where, key, affinity, strategy, timeout)
        request.waits_for_unknown_model = True
        return _Acquisition(self, request)

    async def checkout(
        self,
        where: Selector = ANY,
        *,
        key: Key | None = None,
        affinity: Key | None = None,
        strategy: Strategy | None = None,
        timeout: float | None = None,
    ) -> Ticket[C]:
        """A ticket that any task can use, until `ticket.release()`.

        Raises `UnknownModel` at once, `QueueFull` if too many wait, and `NoMatch` if no worker is free in time.
        """
        return await self._checkout(self._request(where, key, affinity, strategy, timeout))

    async def checkout_pair(
        self,
        where: Selector = ANY,
        *,
        key: Key | None = None,
        affinity: Key | None = None,
        strategy: Strategy | None = None,
        timeout: float | None = None,
    ) -> tuple[Ticket[C], Ticket[C]]:
        """Tickets for a prefill worker and for a decode worker, in that order, that can reach each other."""
        request, started = self._request(where, key, affinity, strategy, timeout), self._loop.time()
        prefill = await self._checkout(prefill_request(request, self._picker))
        try:
            left = timeout and max(0, started + timeout - self._loop.time())
            return prefill, await self._checkout(decode_request(request, prefill.worker, left))
        except BaseException:
            prefill.release()
            raise

    async def start(
        self,
        send: Callable[[Ticket[C]], Awaitable[T]],
        where: Selector = ANY,
        *,
        attempts: int = 3,
        key: Key | None = None,
        affinity: Key | None = None,
        strategy: Strategy | None = None,
        timeout: float | None = None,
    ) -> tuple[Ticket[C], T]:
        """Check out a ticket, and run `send(ticket)`. If that ends in `WorkerLost`, try another worker.

        Gives the ticket, which is still out, and what `send` returned.
        """
        _check_count("attempts", attempts, 1)
        request = self._request(where, key, affinity, strategy, timeout)
        failed = None
        while True:
            ticket = await self._checkout(request)
            try:
                return ticket, await ticket.run(send(ticket))
            except BaseException as error:
                ticket.release()
                attempts -= 1
                if not (attempts and isinstance(error, WorkerLost)):
                    raise
            if key is None:
                request.tried |= {ticket.worker.name}
            elif ticket._member is failed:  # A key moves only off a skipped worker, and other streams clear strikes.
                self._picker.blame(ticket._member, "broken")
            failed = ticket._member

    async def call(
        self,
        send: Callable[[Ticket[C]], Awaitable[T]],
        where: Selector = ANY,
        *,
        attempts: int = 3,
        key: Key | None = None,
        affinity: Key | None = None,
        strategy: Strategy | None = None,
        timeout: float | None = None,
    ) -> T:
        """As `start`, for a request that is over when `send` returns."""
        ticket, result = await self.start(
            send, where, attempts=attempts, key=key, affinity=affinity, strategy=strategy, timeout=timeout
        )
        ticket.release()
        return result

    def pick(
        self,
        where: Selector = ANY,
        *,
        key: Key | None = None,
        affinity: Key | None = None,
        strategy: Strategy | None = None,
    ) -> Worker:
        """The worker that `acquire` would take, with nothing bound to it."""
        if member := self._pick(request := self._request(where, key, affinity, strategy, None)):
            return member.worker
        raise self._picker.nothing_for(request)

    def report_load(self, worker: Worker | str, load: float) -> None:
        """Requests that the worker has from elsewhere. It counts until the next report."""
        if not 0 <= load < math.inf:
            raise InvalidInput(f"a load is {load}; it must be a finite number, 0 or more")
        if member := self._picker.serving.get(_name(worker)):
            member.report_load(load)

    def report_down(self, worker: Worker | str, seconds: float = 5) -> None:
        """Skip the worker for a while, unless no other matches."""
        _check_seconds("seconds", seconds)
        if member := self._picker.serving.get(_name(worker)):
            self._picker.skip(member, seconds)

    def _request(
        self, where: Selector, key: Key | None, affinity: Key | None, strategy: Strategy | None, timeout: float | None
    ) -> Request:
        if not isinstance(where, Selector):
            raise not_a_selector(where)
        if timeout is not None:
            _check_seconds("timeout", timeout)
        if key is not None or affinity is not None:
            if key is not None and affinity is not None:
                raise InvalidInput("give a key, which is strict, or an affinity, which spills; not both")
            if not isinstance(affinity if key is None else key, _KEYS):
                raise InvalidInput("a key or an affinity must be text or bytes")
        if strategy and strategy not in STRATEGIES:
            raise not_a_strategy(strategy)
        return Request(where, strategy or self._strategy, key, affinity, timeout)

    def _pick(self, request: Request) -> WorkerClient[C] | None:
        if self._fleet.current is not self._picker.snapshot:
            self._roster.catch_up()
        if self._roster.is_closed:
            raise Closed("the pool is closed")
        if (balancer := self._picker.balancer(request.where)) is not None:
            return balancer.pick(request)
        request.needs_room_in = None
        return None

    def _take(self, request: Request) -> Ticket[C] | None:
        """None if the request must wait."""
        if member := self._pick(request):
            return Ticket(member, self._issuer)
        if request.accepts and self._picker.end_skips_for_pair(request):
            return self._take(request)
        if request.timeout is None and request.needs_room_in is None and not self._picker.may_improve(request):
            raise self._picker.nothing_for(request)
        return None

    async def _checkout(self, request: Request) -> Ticket[C]:
        ticket = await self._issue(request)
        self._sweeper.watch(ticket._binding)
        return ticket

    async def _issue(self, request: Request) -> Ticket[C]:
        if self._queue.counts:
            self._roster.catch_up()
            self._queue.serve()
        if ticket := self._take(request):
            return ticket
        picker, timeout = self._picker, DEFAULT_WAIT if request.timeout is None else request.timeout
        may_be_hopeless = request.needs_room_in is None and not request.waits_for_unknown_model
        is_hopeless = may_be_hopeless and is_unknown(picker.snapshot, request.where.model, picker.departed)
        if timeout > 0 and not is_hopeless:
            # A request that a worker has room for is not one too many while that worker's client is being made.
            extra_places = self._cap and self._cap * picker.clients_to_come(request)
            if ticket := await self._queue.wait(request, picker.model_of(request), timeout, extra_places):
                return ticket
        raise picker.nothing_for(request)

    def _take_back(self, member: WorkerClient[C], binding: Binding, cleanups: Sequence[Cleanup], dropped: bool) -> None:
        # The garbage collector can strike in the middle of a pick.
        if dropped or threading.get_ident() != self._thread:
            with suppress(RuntimeError):  # The loop has ended, and the pool with it.
                self._loop.call_soon_threadsafe(self._take_back, member, binding, cleanups, False)
        else:
            self._sweeper.forget(binding)
            self._roster.release(member, binding, cleanups)


class _Acquisition(Generic[C]):
    __slots__ = ("_pool", "_request", "_ticket")

    def __init__(self, pool: Pool[C], request: Request) -> None:
        self._pool, self._request = pool, request

    async def __aenter__(self) -> Ticket[C]:
        self._ticket = await self._pool._issue(self._request)
        return await self._ticket.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._ticket.__aexit__(kind, error, trace)


_KEYS = str, bytes
_NUMBERS = int, float


def _name(worker: Worker | str) -> str:
    return worker if isinstance(worker, str) else worker.name


def _check_seconds(name: str, seconds: float) -> None:
    if not isinstance(seconds, _NUMBERS) or math.isnan(seconds):
        raise InvalidInput(f"{name} is {seconds!r}; it must be a number of seconds")


def _check_count(name: str, count: int | None, least: int) -> None:
    if count is not None and not (isinstance(count, int) and count >= least):
        raise InvalidInput(f"{name} is {count!r}; it must be a whole number, {least} or more")


@overload
def pool(
    fleet: Watch,
    factory: Callable[[Worker], Coroutine[Any, Any, C]],
    where: Selector = ...,
    *,
    strategy: Strategy = ...,
    max_in_flight: int | None = ...,
    max_waiting: int | None = ...,
    close: Callable[[C], object] | None = ...,
    on_lost: Callable[[Ticket[C]], object] | None = ...,
    close_timeout: float = ...,
    drained_grace: float = ...,
) -> AbstractAsyncContextManager[Pool[C], None]: ...


@overload
def pool(
    fleet: Watch,
    factory: Callable[[Worker], C],
    where: Selector = ...,
    *,
    strategy: Strategy = ...,
    max_in_flight: int | None = ...,
    max_waiting: int | None = ...,
    close: Callable[[C], object] | None = ...,
    on_lost: Callable[[Ticket[C]], object] | None = ...,
    close_timeout: float = ...,
    drained_grace: float = ...,
) -> AbstractAsyncContextManager[Pool[C], None]: ...


@asynccontextmanager  # type: ignore[misc]
async def pool(
    fleet: Watch,
    factory: Factory[C],
    where: Selector = ANY,
    *,
    strategy: Strategy = "least_in_flight",
    max_in_flight: int | None = None,
    max_waiting: int | None = None,
    close: Callable[[C], object] | None = None,
    on_lost: Callable[[Ticket[C]], object] | None = None,
    close_timeout: float = 30,
    drained_grace: float = 30,
) -> AsyncIterator[Pool[C]]:
    """Keep a client, made by `factory(worker)`, for each routable worker that matches.

    A factory that is not `async def` runs in a thread. Clients are closed by `close(client)`, or else by
    their own `aclose` or `close`. `on_lost(ticket)` runs for each request that fails with its worker.
    Each worker gets up to `max_in_flight` requests, and up to `max_waiting` more wait for each model.
    Leaving the block waits up to `close_timeout` seconds for requests in flight. When a drained worker goes,
    its requests get `drained_grace` seconds more, since their last answers may still be on their way.
    """
    if not isinstance(where, Selector):
        raise not_a_selector(where)
    if strategy not in STRATEGIES:
        raise not_a_strategy(strategy)
    _check_count("max_in_flight", max_in_flight, 1)
    _check_count("max_waiting", max_waiting, 0)
    usual = _MAX_WAITING_UNDER_A_CAP if max_in_flight else math.inf
    limits = max_in_flight or math.inf, usual if max_waiting is None else max_waiting
    workers = Pool(fleet, ClientFactory(factory, close), where, strategy, on_lost, drained_grace, *limits)
    roster = workers._roster
    try:
        async with answering_roll_calls(fleet, "pool", "", roster.leaving, roster.news), background() as tasks:
            tasks.start_soon(roster.keep_up)
            tasks.start_soon(roster.do_chores, tasks)
            try:
                with workers._queue.gauged():
                    yield workers
            finally:
                await roster.close(close_timeout)
    finally:
        await roster.close_the_rest()
