"""Keeping marks in effect while no operator is there."""

import math
import time

import anyio

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.telemetry import log
from rollbook.discovery.errors import AccessDenied, RollbookError
from rollbook.discovery.etcd import Etcd, Link
from rollbook.discovery.format.holds import next_expiry, upkeep_due
from rollbook.discovery.format.records import is_cordoned
from rollbook.discovery.registrar.marks import tend_mark
from rollbook.discovery.registrar.worker_keys import keyspace

from ..fleet.entries import Exclusion, Verdict, has_departed, unapplied_taints
from ..fleet.snapshot import Changes, Snapshot
from ..sources.narrowed import Dispatcher
from .target import ActionResult, for_each

_LONGEST_PAUSE = 60.0


def due_time(verdict: Verdict | None) -> float:
    """When `tend_mark` next has something to do for the worker, as `time.time()` counts."""
    if verdict is None:
        return math.inf
    mark = verdict.mark
    if isinstance(verdict, Exclusion) and (verdict.exposed or (verdict.state == "cordoned" and not is_cordoned(mark))):
        return 0
    if mark is None:
        return math.inf
    if has_departed(verdict):
        return next_expiry(mark) if mark.gone_since and mark.lease in ("", "0") else 0
    return 0 if unapplied_taints(verdict) or not (verdict.lifecycle or mark.lease) else upkeep_due(mark)


class Upkeep:
    """Tends each mark that is due, as soon as the view shows it. Several may run at once, as each write is guarded.

    One that stays due is tried again, ever more slowly.
    """

    def __init__(self, etcd: Etcd, dispatcher: Dispatcher) -> None:
        self.may_write = Latest(False)
        """Whether etcd lets this process keep marks up."""
        self._etcd, self._dispatcher = etcd, dispatcher
        self._due: dict[str, tuple[float, float]] = {}  # When, and the pause before a further try.
        self._news = Latest(None)

    async def run(self) -> None:
        while not self.may_write.value:
            try:
                await self._etcd.attempt(self._try_writing)
                self.may_write.set(True)
            except RollbookError as error:
                await anyio.sleep(_LONGEST_PAUSE if isinstance(error, AccessDenied) else self._etcd.timing.heartbeat)
        news = self._news.reader()
        for verdict in self._dispatcher.seen.verdicts():
            self._plan(verdict.name, verdict)
        with self._dispatcher.listening(self._follow):
            while True:
                now = time.time()
                await for_each([name for name, (due, _) in self._due.items() if due <= now], self._tend)
                with anyio.move_on_after(min((due for due, _ in self._due.values()), default=math.inf) - time.time()):
                    await news.next()

    async def _try_writing(self, link: Link) -> None:
        await link.check_writable(keyspace(self._etcd).span("marks", ())[0])

    def _follow(self, snapshot: Snapshot, changes: Changes) -> None:
        for name in changes.verdict_names():
            self._plan(name, snapshot.get(name))

    def _plan(self, name: str, verdict: Verdict | None) -> None:
        if (due := due_time(verdict)) < math.inf:
            self._due[name] = due, self._etcd.timing.longest_backoff
            self._news.set(None)
        else:
            self._due.pop(name, None)

    async def _tend(self, name: str) -> ActionResult:
        if name in self._due:
            pause = self._due[name][1]
            self._due[name] = time.time() + pause, min(2 * pause, _LONGEST_PAUSE)
        try:
            await tend_mark(self._etcd, name)
        except RollbookError as error:
            log.warning("the mark of %s can't be kept up: %s", name, error)
        return ActionResult(name, True)
