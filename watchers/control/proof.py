"""Gathering the evidence that cordoned workers are idle: first the frontends' reports, then the engines' counts."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.discovery.errors import Closed, RollbookError, UnknownWorker, Unreachable
from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.holds import holds_of
from rollbook.discovery.format.keys import format_scope
from rollbook.discovery.format.records import Mark, is_cordoned
from rollbook.discovery.frontends.drain_rule import Draining, Leaving, Reading, Sending, judge_drain
from rollbook.discovery.frontends.roll import Roll
from rollbook.discovery.registrar.desired import is_headless
from rollbook.discovery.registrar.marks import edit_mark

from ..fleet.entries import Exclusion, Verdict, group_name_of, has_departed
from ..fleet.snapshot import Snapshot
from ..watching import watch
from .holding import Held
from .target import ActionResult, for_each


def engines_of(snapshot: Snapshot, name: str) -> list[str]:
    """The workers whose counts cover this one's work: itself, or all in its group that take traffic."""
    group = snapshot.groups.get(group_name_of(snapshot.get(name)))
    members = (snapshot.get(each) for each in (group.members if group and name in group.members else ()))
    return [each.name for each in members if each and each.lifecycle and not is_headless(each.lifecycle)] or [name]


async def prove_idle(
    etcd: Etcd, held: Held, workers: Sequence[str], hold: str, progress: Callable[[Draining], None]
) -> list[Draining]:
    """Until none of the workers is busy. Their `hold` must have been placed with a roll call."""
    news = Latest(None)
    changes, roll = news.reader(), Roll(etcd, held.revision, lambda: news.set(None))
    proof = _Proof(etcd, held, roll, workers, hold, progress)
    async with background() as tasks:
        tasks.start_soon(roll.run)
        async with watch(etcd, format_scope(held.listed._journal.scope)) as fleet:
            with fleet._view.listening(lambda _: news.set(None)):
                while True:
                    if fleet.current.status == "closed":
                        raise Closed("the connection closed during the drain")
                    if fleet.applied_revision >= held.revision or roll.is_wiped:
                        await proof.advance(fleet.current)
                        if not proof.busy:
                            return sorted(proof.known.values())
                    await changes.next()


class _Proof:
    """A worker's verdict stands once it is not busy. A question stands only while no frontend holds on."""

    def __init__(
        self,
        etcd: Etcd,
        held: Held,
        roll: Roll,
        workers: Sequence[str],
        hold: str,
        progress: Callable[[Draining], None],
    ) -> None:
        self.known: dict[str, Draining] = {}
        self.busy = {
            name: Leaving(name, held.revisions[name], group_name_of(held.listed.get(name))) for name in workers
        }
        self._etcd, self._roll, self._hold, self._progress = etcd, roll, hold, progress
        self._engines = {name: engines_of(held.listed, name) for name in workers}
        self._counters = {
            name: _Counter(held.listed.get(name)) for engines in self._engines.values() for name in engines
        }

    async def advance(self, snapshot: Snapshot) -> None:
        to_ask = set()
        readings = {name: each.read(snapshot.get(name), self._roll.is_wiped) for name, each in self._counters.items()}
        for name, leaving in list(self.busy.items()):
            verdict, sending, engines = snapshot.get(name), self._roll.who_may_send(leaving), self._engines[name]
            is_there = verdict and not verdict.unconfirmed and not has_departed(verdict) and not self._roll.is_wiped
            if verdict and is_there and self._hold not in holds_of(verdict.mark):
                raise RollbookError(f"{name} was uncordoned while it drained")
            now = judge_drain(name, sending, [readings[each] for each in engines])
            for engine in engines if now.phase == "busy" else ():
                if sending.awaited:
                    self._counters[engine].start_over(sending)
                elif not (self._counters[engine].question or readings[engine].unknown):
                    to_ask.add(engine)
            if now.phase != "busy":
                del self.busy[name]
            if now != self.known.get(name):
                self.known[name] = now
                self._progress(now)
        for result in await for_each(to_ask, self._ask) if to_ask else ():
            if result.error:
                raise RollbookError(f"{result.worker} could not be asked for its count: {result.error}")

    async def _ask(self, name: str) -> ActionResult:
        def edit(mark: Mark) -> Mark:
            return replace(mark, recount=max(time.time(), mark.recount + 0.001)) if mark.cordoned else mark

        with suppress(UnknownWorker, Unreachable):  # The watches tell of either.
            self._counters[name].question = (await edit_mark(self._etcd, name, edit)).mark.recount
        return ActionResult(name, True)


class _Counter:
    """Reads one worker's count. It is fresh if it answers our question, or a later one."""

    def __init__(self, before: Verdict | None) -> None:
        self.question = 0.0
        self._last = before.lifecycle.in_flight if before and before.lifecycle else None
        self._zero_is_old = self._last == 0

    def start_over(self, sending: Sending) -> None:
        self.question = 0
        self._zero_is_old |= sending.is_known and self._last == 0

    def read(self, verdict: Verdict | None, is_wiped: bool) -> Reading:
        if is_wiped or (verdict and verdict.unconfirmed):
            return Reading(unknown="its count was lost with etcd's data")
        if verdict is None or has_departed(verdict):
            return Reading(unknown="it is no longer registered, and its engine may still have requests")
        lifecycle, mark = verdict.lifecycle, verdict.mark
        if lifecycle is None:
            exposed = "; its instance is back" if isinstance(verdict, Exclusion) and verdict.exposed else ""
            return Reading(unknown=f"neither it nor Dynamo's frontends report their requests{exposed}")
        if not (mark and is_cordoned(mark)):
            return Reading(unknown=f"{verdict.name} was uncordoned, and no longer counts")
        if lifecycle.state == "gone" and not lifecycle.finishing and lifecycle.counted_for is not None:
            return Reading(0, is_fresh=True)
        if not lifecycle.counts_requests:
            return Reading(unknown=f"it doesn't report its requests{' yet' * (lifecycle.state == 'starting')}")
        was_asked = 0 < self.question <= mark.recount
        if lifecycle.counted_for is not None:
            return Reading(lifecycle.in_flight, was_asked and lifecycle.counted_for == mark.recount)
        # It takes no questions, so a 0 is known to be new only if it came after the last frontend had let go.
        self._last = lifecycle.in_flight
        self._zero_is_old &= self._last == 0
        if self._zero_is_old:
            return Reading(unknown="its count of 0 may be old, and its rollbook is too old to be asked again")
        return Reading(self._last, is_fresh=True)
