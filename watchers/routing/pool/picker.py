"""From a request to one of a pool's workers, or to the reason why there is none."""

import asyncio
import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Generic, TypeVar

from rollbook.discovery._support.telemetry import log

from ...fleet.departed import Departed
from ...fleet.index import matching
from ...fleet.selector import Selector
from ...fleet.snapshot import Snapshot
from ..selection import NoMatch, no_match
from .balancer import Balancer
from .connection_errors import Fault
from .request import Request
from .worker_client import WorkerClient

C = TypeVar("C")

_name = attrgetter("worker.name")

_MOST_BALANCERS = 1024
# Seconds that a worker is skipped, by its strikes. A broken connection is one strike, and a failed connect two.
_SKIPS = 0, 0, 5, 10, 20, 30


class Picker(Generic[C]):
    """Keeps a balancer for each selector in use, of the members that have a client and are not down.

    `changed` is called whenever a request that had to wait may now fare better.
    """

    def __init__(self, where: Selector, snapshot: Snapshot, changed: Callable[[], None]) -> None:
        self.where, self.snapshot, self.changed = where, snapshot, changed
        self.serving: dict[str, WorkerClient[C]] = {}
        self.departed = Departed()
        self.is_index_far_behind = False
        """So much came or went with this snapshot that asking each member costs less than updating the index."""
        self._down: dict[WorkerClient[C], asyncio.TimerHandle] = {}
        self._balancers: dict[Selector, Balancer[WorkerClient[C]]] = {}  # None of them is empty.
        self._last_asked: Selector | None = None
        self._last_found: Balancer[WorkerClient[C]] | None = None

    def balancer(self, where: Selector) -> Balancer[WorkerClient[C]] | None:
        """None if it would be empty."""
        if where is not self._last_asked:  # Looking a selector up calls its `__hash__`, which is slow.
            if (found := self._balancers.get(where)) is None:
                return self._open_balancer(where)
            self._last_asked, self._last_found = where, found
        return self._last_found

    def offer(self, member: WorkerClient[C]) -> None:
        if member.made and member not in self._down:
            for balancer in self._balancers.values():
                balancer.update(member, self.snapshot)
            self._drop_empty_balancers()
            self.changed()

    def withhold(self, member: WorkerClient[C]) -> None:
        if timer := self._down.pop(member, None):
            timer.cancel()
        for balancer in self._balancers.values():
            balancer.discard(member)
        self._drop_empty_balancers()

    def start_over(self) -> None:
        self._balancers, self._last_asked = {}, None

    def skip(self, member: WorkerClient[C], seconds: float) -> None:
        if member.made and not member.retired:
            self.withhold(member)
            self._down[member] = asyncio.get_running_loop().call_later(seconds, self._try_again, member)
            self.changed()

    def is_skipped(self, member: WorkerClient[C]) -> bool:
        return member in self._down

    def end_skips_for_pair(self, request: Request) -> bool:
        """Whether any ended. Like a single request, a pair takes skipped workers if it has no others to wait for."""
        members = self._halves(request) if self._down else []
        if any(member.is_full for member in members):
            return False
        skipped = list(filter(self.is_skipped, members))
        for member in skipped:
            self._down[member].cancel()
            self._try_again(member)
        return bool(skipped)

    def blame(self, member: WorkerClient[C], fault: Fault) -> None:
        if member in self._down or member.retired:  # Requests that fail together count once.
            return
        member.strikes = min(max(member.strikes + 1, 2 if fault == "unreachable" else 1), len(_SKIPS) - 1)
        if seconds := _SKIPS[member.strikes]:
            log.warning("connections to %s fail; it is skipped for %g s", member.worker.name, seconds)
            self.skip(member, seconds)

    def matching(self, where: Selector) -> list[WorkerClient[C]]:
        """In no set order."""
        return [member for member in self._near(where) if where.matches(member.worker)]

    def model_of(self, request: Request) -> str:
        """The model's own name, also where the request has an alias or an adapter."""
        if not (name := request.where.model or self.where.model):
            return ""
        for member in self.balancer(request.where) or self.matching(request.where):
            return member.worker.model
        return self.departed.model_of(name) or name

    def clients_to_come(self, request: Request) -> int:
        """How many workers lack only their client, for a request that found nobody."""
        members = self.matching(request.where) if request.needs_room_in is None else []
        return sum(not (member.made or member.failure) for member in members)

    def may_improve(self, request: Request) -> bool:
        """Whether a request that found nobody has a chance without a change to the fleet."""
        if request.accepts:  # It may lack only a partner's client, or room there.
            return any(member.is_full or not (member.made or member.failure) for member in self._halves(request))
        return any(not member.failure for member in self.matching(request.where))

    def nothing_for(self, request: Request) -> NoMatch:
        if request.needs_room_in is not None:
            return NoMatch(f"each worker that could take a request for {request.where} is at max_in_flight")
        members = self.matching(request.where)
        if not members:
            return no_match(self.snapshot, self.where, request.where, known=self.departed)
        if any(member.made for member in members):
            return NoMatch(f"no worker that matches {request.where} has a free partner within its kv_transfer_domain")
        first = min(members, key=_name)
        name, failure = first.worker.name, first.failure
        cause = f"the factory raised {type(failure).__name__}" if failure else "it is still being made"
        error = NoMatch(f"{len(members)} matching workers have no client; for {name}, {cause}")
        error.__cause__ = failure
        return error

    def _near(self, where: Selector) -> Iterable[WorkerClient[C]]:
        """Those that match, and perhaps others."""
        if where.narrows and not self.is_index_far_behind:
            return [self.serving[name] for name in matching(self.snapshot, where) if name in self.serving]
        return self.serving.values()

    def _drop_empty_balancers(self) -> None:
        if not all(self._balancers.values()):
            self._balancers = {where: balancer for where, balancer in self._balancers.items() if balancer}
            self._last_asked = None

    def _halves(self, request: Request) -> list[WorkerClient[C]]:
        return self.matching(replace(request.where, role=None))

    def _try_again(self, member: WorkerClient[C]) -> None:
        del self._down[member]
        self.offer(member)

    def _open_balancer(self, where: Selector) -> Balancer[WorkerClient[C]] | None:
        members = [member for member in self._near(where) if member.made and where.matches(member.worker)]
        members.sort(key=_name)
        weighing = replace(where, prefer={**self.where.prefer, **where.prefer})
        if not (balancer := Balancer(weighing, (each for each in members if each not in self._down), self.snapshot)):
            # It is not kept: requests for unknown models must not fill the cache.
            return Balancer(weighing, random.sample(members, len(members)), self.snapshot) if members else None
        if len(self._balancers) >= _MOST_BALANCERS:
            del self._balancers[next(iter(self._balancers))]
        self._balancers[where], self._last_asked = balancer, None
        return balancer
