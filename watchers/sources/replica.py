"""What every source does with the entries that it finds."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from itertools import islice

import anyio

from rollbook.discovery._support.latest import Condition, Latest
from rollbook.discovery._support.timing import Timing
from rollbook.discovery.errors import AccessDenied, Closed, InvalidInput, RollbookError
from rollbook.discovery.format.frontends import Frontend
from rollbook.discovery.format.keys import Scope, format_scope

from ..fleet.entries import Entry
from ..fleet.selector import ANY, Selector
from .publisher import Publisher
from .wipe_grace import Continuity, WipeGrace

RUNNING: dict["Replica", str] = {}
"""The scope of each replica in this process that no selector narrows, for its gauges."""


class _Listing:
    """Which known names a list lacks. They are read in step with it, since all at once would hold the event loop."""

    def __init__(self, known: Iterator[str] | None) -> None:
        self._unread = known
        self._known, self._listed = set[str](), set[str]()

    def add(self, names: Collection[str]) -> None:
        if self._unread:
            self._known.update(islice(self._unread, len(names)))
            self._listed.update(names)

    def missing(self) -> set[str]:
        self._known.update(self._unread or ())
        return self._known - self._listed


class Replica(ABC):
    """A local copy of one scope, and the judge of its status.

    A source feeds it lists and changes, and tells it when etcd confirmed them and when the link broke.
    Whatever the source, the view is then `live` only while a recent confirmation stands, and a list that
    lacks workers passes through the wipe grace.
    """

    def __init__(self, timing: Timing, scope: Scope, where: Selector = ANY) -> None:
        self.view = Publisher(self, scope, where)
        self.confirmed_at = 0.0
        self.lost: Container[str] = ()
        self.roll_call = Latest(0)
        self._timing = timing
        self._applied = 0
        self._confirmed = -math.inf
        self._heard_at = -math.inf  # When a relay or the cache last gave a whole view.
        self._grace = WipeGrace(timing.wipe_grace, time.monotonic)
        self._listing: _Listing | None = None
        self._is_staging = self._is_usable = False
        self._trouble = "not synced yet"  # Why the source can't confirm the view.
        self._failure: RollbookError | None = None
        self._progress = Condition()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    @property
    def applied_revision(self) -> int:
        return self._applied

    @property
    def unconfirmed_for(self) -> float:
        return time.monotonic() - self._confirmed

    @property
    def _is_hopeless(self) -> bool:
        return isinstance(self._failure, AccessDenied | InvalidInput | Closed)

    async def needs_a_stand_in(self, patience: float) -> bool:
        """Whether the source has no live view to start with. One that refuses us is not covered up."""
        with anyio.move_on_after(patience):
            await self._progress.until(lambda: self._is_usable or self._failure)
        return self.view.current.status == "stale" and not self._is_hopeless

    def restore(self, entries: Mapping[str, Entry], revision: int, applied: int, confirmed_at: float) -> bool:
        """Take a view that an earlier process had, unless the source is giving one, or has given a better one."""
        has_better = self.view.current.status != "stale" or applied < self._applied or confirmed_at < self.confirmed_at
        if has_better or self._listing or self._is_staging:
            return False
        cause = self._failure or "its source has not answered yet"
        self._begin_list()
        self._stage(entries)
        self._applied, self._heard_at, self._is_usable = applied, time.monotonic(), True
        Replica.confirm(self, time.monotonic() - max(0, time.time() - confirmed_at))
        self._publish(revision, "same", f"the view is from the disk cache: {cause}")
        return True

    async def until_usable(self, timeout: float) -> None:
        """Until the view is live, or the source has nothing better. A list may outlast `timeout`; failures may not."""
        with anyio.move_on_after(timeout):
            await self._progress.until(lambda: self._is_usable or self._is_hopeless)
        await self._progress.until(lambda: self._is_usable or self._failure)
        if self._failure and not self._is_usable:
            raise type(self._failure)(str(self._failure))
        with anyio.move_on_after(self._timing.longest_lag):  # A long list is old when it ends; its sequel is near.
            await self._progress.until(lambda: self._trouble or self.view.current.status != "stale")

    @abstractmethod
    def announcing(self, describe: Callable[[], Frontend], news: Latest[None]) -> AbstractAsyncContextManager[None]:
        """Make a frontend known by the way that the view comes."""

    def confirm(self, when: float) -> None:
        """At this time of the monotonic clock, etcd had no change that the view lacks."""
        if when > self._confirmed:
            self._confirmed, self.confirmed_at = when, time.time() - (time.monotonic() - when)

    def _begin_list(self) -> None:
        self._listing = _Listing(self.view.current._names() if self.view.has_published else None)
        self._grace.begin_list(self.view.current)

    def _stage(self, entries: Mapping[str, Entry | None]) -> None:
        self._is_staging = True
        if self._listing:
            self._listing.add(entries)
        self._grace.note(entries)
        self.view.stage(entries)

    def _publish(self, revision: int, history: Continuity | None = None, trouble: str = "") -> None:
        """`history` ends a list."""
        if history:
            listing, self._listing = self._listing, None
            self._stage(dict.fromkeys(listing.missing() if listing else ()))
        if corrections := self._grace.correct(self.view.current, history):
            self.view.stage(corrections)
        self._is_staging, self._trouble = False, trouble
        error = trouble or self._lag()
        self.view.publish(revision, "stale" if error else "live", error)
        if history or error or self._timer is None or not self._is_usable:
            self._review()

    def _interrupt(self, error: RollbookError) -> None:
        """Keep the last snapshot, as stale. A list must come next."""
        self.view.discard_staged()
        self._grace.interrupt()
        self._listing, self._is_staging, self._trouble = None, False, str(error)
        self._review()

    def _give_up_waiting(self, failure: RollbookError) -> None:
        """There is nothing more to try for now, so those who wait for a first view can have a stale one or this."""
        self._failure = failure
        self._review()

    @contextmanager
    def _running(self) -> Iterator[None]:
        if not self.view.where.narrows:
            RUNNING[self] = format_scope(self.view.scope)
        try:
            yield
        finally:
            RUNNING.pop(self, None)
            self._failure, self._trouble = Closed("the connection is closed"), "closed"
            self._progress.notify()
            self._set_timer(math.inf)
            self.view.set_status("closed", self.view.current.error)

    def _lag(self) -> str:
        if self.unconfirmed_for < self._timing.longest_lag:
            return ""
        return f"the view lags: etcd has not confirmed it for {self._timing.longest_lag:g} s"

    def _review(self) -> None:
        """Bring the status up to date, and plan the next look."""
        if self.view.has_published and self.view.current.status != "closed":
            error = self._trouble or self._lag()
            self.view.set_status("stale" if error else "live", error)
            self._is_usable = self._is_usable or not self._trouble or self._failure is not None
            if not error:
                grace_ends = math.inf if self._is_staging else self._grace.next_deadline
                self._set_timer(min(self._timer_due, self._confirmed + self._timing.longest_lag, grace_ends))
        self._progress.notify()

    def _set_timer(self, due: float) -> None:
        """A callback and not a task: after a blocked loop it must run before anything reads the status."""
        if due != self._timer_due:
            if self._timer:
                self._timer.cancel()
            loop, self._timer_due = asyncio.get_running_loop(), due
            self._timer = None if due == math.inf else loop.call_later(due - time.monotonic(), self._time_is_up)

    def _time_is_up(self) -> None:
        self._timer, self._timer_due = None, math.inf
        if not (self._trouble or self._is_staging) and self._grace.next_deadline <= time.monotonic():
            self._publish(self.applied_revision)
        self._review()
