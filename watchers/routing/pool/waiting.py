"""The requests that wait for a worker, or for room on one."""

import asyncio
import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import anyio
from opentelemetry.metrics import CallbackOptions, Observation

from rollbook.discovery._support.telemetry import meter
from rollbook.discovery.errors import RollbookError

from .request import Request
from .ticket import Ticket

C = TypeVar("C")

# Keeps the number of series bounded.
_MOST_MODELS = 256

_OPEN: set["Queue[Any]"] = set()


class QueueFull(RollbookError):
    """As many requests as `max_waiting` allows wait for this model already."""


@dataclass(eq=False)
class _Waiter(Generic[C]):
    number: int
    request: Request
    line: Hashable = None
    outcome: Ticket[C] | RollbookError | None = None
    served: asyncio.Event = field(default_factory=asyncio.Event)


class Queue(Generic[C]):
    """First come, first served, among the requests that could take the same room.

    Requests that wait for the same thing stand in one line, so only its head is tried, and no line holds up
    another. `take` gives a request its ticket, or None if it must wait on, or raises if it can't.
    """

    def __init__(self, take: Callable[[Request], Ticket[C] | None], max_waiting: float) -> None:
        self.counts = Counter[str]()
        """By model."""
        self.is_due = False
        """Something has changed, and the lines have not been served since. A newcomer must let them go first."""
        self._take, self._max_waiting = take, max_waiting
        self._lines: dict[Hashable, OrderedDict[_Waiter[C], None]] = {}
        self._numbers = itertools.count()

    @contextmanager
    def gauged(self) -> Iterator[None]:
        _OPEN.add(self)
        try:
            yield
        finally:
            _OPEN.remove(self)

    async def wait(self, request: Request, model: str, timeout: float, extra_places: int) -> Ticket[C] | None:
        if self.counts[model] >= self._max_waiting + extra_places:
            raise QueueFull(f"the queue for {model or 'a worker'} is full, with {self.counts[model]} waiting")
        self._enter(waiter := _Waiter[C](next(self._numbers), request))
        self.counts[model] += 1
        try:
            with anyio.move_on_after(timeout):
                await waiter.served.wait()
        except BaseException:
            if isinstance(waiter.outcome, Ticket):
                waiter.outcome.release()
            raise
        finally:
            self.counts[model] -= 1
            if not self.counts[model]:
                del self.counts[model]
            if waiter.outcome is None:
                self._leave(waiter)
                self.serve_soon()
        if isinstance(waiter.outcome, RollbookError):
            raise waiter.outcome
        return waiter.outcome

    def serve_soon(self) -> None:
        if self._lines and not self.is_due:
            self.is_due = True
            asyncio.get_running_loop().call_soon(self.serve)

    def serve(self) -> None:
        if not self.is_due:
            return
        self.is_due = False
        heads = [(head.number, head) for head in (next(iter(line)) for line in self._lines.values())]
        heapq.heapify(heads)
        while heads:
            _, waiter = heapq.heappop(heads)
            try:
                waiter.outcome = self._take(waiter.request)
            except RollbookError as error:
                waiter.outcome = error
            if waiter.outcome is None and _line_of(waiter.request) == waiter.line:
                continue
            if line := self._leave(waiter):
                heapq.heappush(heads, ((head := next(iter(line))).number, head))
            if waiter.outcome is None:
                self._enter(waiter)
            else:
                waiter.served.set()

    def _enter(self, waiter: _Waiter[C]) -> None:
        waiter.line = _line_of(waiter.request)
        self._lines.setdefault(waiter.line, OrderedDict())[waiter] = None

    def _leave(self, waiter: _Waiter[C]) -> OrderedDict[_Waiter[C], None]:
        """What is left of its line."""
        line = self._lines[waiter.line]
        del line[waiter]
        if not line:
            del self._lines[waiter.line]
        return line


def _line_of(request: Request) -> Hashable:
    return request.where, request.needs_room_in, request.accepts, request.tried, request.timeout is None


def _waiting(_: CallbackOptions) -> Iterator[Observation]:
    counts = Counter[str]()
    for queue in _OPEN.copy():
        counts.update(dict(queue.counts))
    # An exporter would otherwise keep showing the last number of a queue that has emptied.
    _gauged.update(itertools.islice(counts.keys() - _gauged, _MOST_MODELS - len(_gauged)))
    for model in _gauged | {model for model, _ in counts.most_common(_MOST_MODELS)}:
        yield Observation(counts[model], {"model": model})


_gauged: set[str] = set()
meter.create_observable_gauge("rollbook.pool.waiting", [_waiting], "{request}", "Requests that wait for a worker")
