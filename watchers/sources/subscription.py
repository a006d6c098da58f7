"""One scope and selector, followed through whichever relay is live."""

import math
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Sequence
from contextlib import aclosing, asynccontextmanager

import anyio
from msgspec.structs import replace

from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.resolving import Server, resolve
from rollbook.discovery._support.timing import Timing
from rollbook.discovery.errors import RollbookError, Unreachable
from rollbook.discovery.format.frontends import Frontend
from rollbook.discovery.format.keys import Scope, format_scope

from ..fleet.entries import Entry, Worker
from ..fleet.selector import Selector
from ..wire import discovery_pb2 as pb
from ..wire.messages import selector_message
from ..wire.updates import read_entries
from .relay_reports import Opener, RelayReporter, reporting
from .replica import Replica
from .wipe_grace import Continuity

Dial = Callable[[Server, pb.WatchRequest, Latest[Opener | None]], AsyncGenerator[pb.Update, None]]

# One address may be a balancer's, so it is tried this often before a stale relay is settled for.
_LEAST_TRIES = 6
# How much faster this host's clock may run than a relay's.
_CLOCK_DRIFT = 0.001


class _Stale(Unreachable):
    """The relay answers, but has no live view."""


class Subscription(Replica):
    """Follows one relay for as long as it is live, and otherwise tries each in turn.

    It asks for nothing older than the revision that it has applied, and checks what it gets. A lower revision
    is taken only from a relay that etcd has confirmed since, which shows that etcd has a new history.
    """

    def __init__(self, addresses: Sequence[str], dial: Dial, timing: Timing, scope: Scope, where: Selector) -> None:
        super().__init__(timing, scope, where)
        self._addresses, self._dial = addresses, dial
        self._scope, self._where = format_scope(scope), where
        self._servers: set[Server] = set()
        self._errors: dict[object, RollbookError] = {}
        self._misses = 0  # Tries since a relay was last live.
        self._openers: Latest[Opener | None] = Latest(None)
        self._history: Continuity | None = None  # Of the list that is arriving.

    @asynccontextmanager
    async def announcing(self, describe: Callable[[], Frontend], news: Latest[None]) -> AsyncIterator[None]:
        async with reporting(reporter := RelayReporter(self._openers, describe, news, self._timing)):
            with anyio.move_on_after(self._timing.call_timeout if self.view.current.status == "live" else 0):
                await reporter.has_answer.until(bool)
            yield

    async def run(self) -> None:
        backoff, salt = Backoff(longest=self._timing.longest_backoff), random.random()
        with self._running():
            while True:
                await self._find_servers()
                for server in sorted(self._servers, key=lambda server: hash((salt, server))):
                    try:
                        await self._follow(server)
                    except RollbookError as error:
                        self._errors[server] = error
                        self._interrupt(error)
                    self._misses += 1
                    answers = any(isinstance(error, _Stale) for error in self._errors.values())
                    if self._misses < max(len(self._servers), _LEAST_TRIES if answers else 1):
                        backoff.reset()
                    else:
                        self._give_up_waiting(_all_of(self._errors.values()))
                    await backoff.pause()
                if not self._servers:
                    self._give_up_waiting(_all_of(self._errors.values()))
                    await backoff.pause()

    async def _find_servers(self) -> None:
        """Each address of a name is a relay of its own. A name is resolved again after all have been tried."""
        self._servers, unresolved = set(), dict[object, RollbookError]()
        for address in self._addresses:
            try:
                self._servers.update(await resolve(address, self._timing.ping_timeout))
            except Unreachable as error:
                unresolved[address] = Unreachable(f"the relay at {error}")
        self._errors = {each: error for each, error in self._errors.items() if each in self._servers} | unresolved

    async def _follow(self, server: Server) -> None:
        """Ends only by an error."""
        request = pb.WatchRequest(
            scope=self._scope, selector=selector_message(self._where), heartbeats=True, min_revision=self._applied
        )
        clock, has_listed, leave_at = _RelayClock(), False, math.inf
        self._history = None
        async with aclosing(self._dial(server, request, self._openers)) as updates:
            async for update in updates:
                confirmed = clock.local_time(update) - update.confirmed_seconds_ago
                if update.snapshot and not has_listed:
                    self._history, has_listed = self._judge(server, request, update, confirmed), True
                    self._begin_list()
                if has_listed:
                    self._apply(update, confirmed)
                if update.status == pb.LIVE:
                    self._misses, leave_at = 0, math.inf
                elif not update.more:
                    leave_at = min(leave_at, anyio.current_time() + self._patience())
                    if anyio.current_time() >= leave_at:
                        raise _Stale(f"the relay at {server} is stale: {update.error}")

    def _patience(self) -> float:
        """With a stale relay. When etcd itself is away all are stale, and their clients must not swarm."""
        if len(self._servers) > 1:
            others_are_untried = self._misses < len(self._servers)
        else:  # It may be a balancer's. A lone relay is first given time, since leaving it costs a list.
            others_are_untried = 0 < self._misses < _LEAST_TRIES
        return 0 if others_are_untried or not self._is_usable else self._timing.heartbeat * random.uniform(1, 3)

    def _judge(self, server: Server, request: pb.WatchRequest, first: pb.Update, confirmed: float) -> Continuity:
        """How a relay's list relates to the view. Raises if it is older."""
        applied, is_live = _applied_by(first), first.status == pb.LIVE
        if applied >= self._applied and (is_live or confirmed > self._confirmed):
            # Under a selector, most workers may be missing only because they stopped matching.
            return "same" if self._where.narrows else "unknown"
        if is_live and confirmed > self._heard_at and request.min_revision == self._applied:
            return "new"
        raise _Stale(f"the relay at {server} has an older view, of revision {applied}")

    def _apply(self, update: pb.Update, confirmed: float) -> None:
        if not self._is_staging:
            self.lost = self._lost = set[str]()
        self._lost.update(update.lost)
        self._stage({name: self._believed(entry) for name, entry in read_entries(update).items()})
        if not update.more:
            # Two relays can give the same entries different revisions, since each counts from its own list.
            applied, history = _applied_by(update), self._history
            revision = update.revision if applied < self._applied else max(update.revision, self.view.current.revision)
            self._applied, self._heard_at, self._history = applied, time.monotonic(), None
            self.confirm(confirmed)
            self._publish(revision, history, "" if update.status == pb.LIVE else update.error or "the relay is stale")
            if update.roll_call != self.roll_call.value:
                self.roll_call.set(update.roll_call)

    def _believed(self, entry: Entry | None) -> Entry | None:
        """A relay holds a worker as it last saw it, which may be from before the view saw it change or go."""
        if not (isinstance(entry, Worker) and entry.unconfirmed and self.view.has_published):
            return entry
        shown = self.view.current.get(entry.name)
        if not isinstance(shown, Worker):
            return shown
        return replace(shown, unconfirmed=True) if self._history else entry


class _RelayClock:
    """When a relay sent each message, on our clock, so that time spent in buffers counts as lag."""

    def __init__(self) -> None:
        self._offset = math.inf  # The least that our clock was ever ahead of a message's stamp.
        self._read_at = time.monotonic()

    def local_time(self, update: pb.Update) -> float:
        now = time.monotonic()
        sent = update.sent_at or now
        self._offset = min(self._offset + _CLOCK_DRIFT * (now - self._read_at), now - sent)
        self._read_at = now
        return sent + self._offset


def _applied_by(update: pb.Update) -> int:
    return max(update.applied_revision, update.revision)


def _all_of(errors: Collection[RollbookError]) -> RollbookError:
    kinds = set(map(type, errors))
    kind: type[RollbookError] = kinds.pop() if len(kinds) == 1 else Unreachable
    return kind("; ".join(sorted(set(map(str, errors)))))
