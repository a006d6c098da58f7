"""Gathering the evidence that cordoned workers are idle: first the frontends' reports, then the engines' counts."""

import time
from collections.abc import Callable, Collection, Sequence

import anyio
from msgspec.structs import replace

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.discovery.errors import RollbookError, UnknownWorker, Unreachable
from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.holds import holds_of
from rollbook.discovery.format.records import Mark, is_cordoned
from rollbook.discovery.frontends.drain_rule import Draining, Leaving, Reading, Sending, judge_drain
from rollbook.discovery.frontends.roll import Roll
from rollbook.discovery.registrar.desired import is_headless
from rollbook.discovery.registrar.marks import Edited, edit_marks

from ..fleet.entries import Exclusion, Verdict, group_name_of, has_departed
from ..fleet.snapshot import Snapshot
from .following import Followed
from .holding import Held

_REST = 3
"""Between two judgements of a drain, as a multiple of the time that the last one took."""


def engines_of(snapshot: Snapshot, name: str) -> list[str]:
    """The workers whose counts cover this one's work: itself, or all in its group that take traffic."""
    group = snapshot.groups.get(group_name_of(snapshot.get(name)))
    members = (snapshot.get(each) for each in (group.members if group and name in group.members else ()))
    return [each.name for each in members if each and each.lifecycle and not is_headless(each.lifecycle)] or [name]


def ask_again(mark: Mark) -> Mark:
    """The worker answers with a fresh count, by `counted_for`."""
    return replace(mark, recount=max(time.time(), mark.recount + 0.001)) if mark.cordoned else mark


async def prove_idle(
    etcd: Etcd, held: Held, workers: Sequence[str], hold: str, progress: Callable[[Draining], None]
) -> list[Draining]:
    """Until none of the workers is busy. Their `hold` must have been placed with a roll call."""
    news = Latest(None)
    changes, changed = news.reader(), lambda: news.set(None)
    proof = _Proof(etcd, held, roll := Roll(etcd, held.revision, changed), workers, hold, progress)
    followed = Followed(etcd, {*workers, *proof.counters}, held.revision, changed)
    async with background() as tasks:
        tasks.start_soon(roll.run)
        tasks.start_soon(followed.run)
        while proof.busy:
            await changes.next()
            if followed.refusal:
                raise followed.refusal
            if followed.is_listed:
                started = time.process_time()
                to_ask = proof.advance(followed)
                rest_until = anyio.current_time() + _REST * (time.process_time() - started)
                await proof.ask(to_ask)
                await anyio.sleep_until(rest_until if proof.busy else 0)
    return sorted(proof.known.values())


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
        self.counters = {
            name: _Counter(held.listed.get(name)) for engines in self._engines.values() for name in engines
        }

    def advance(self, followed: Followed) -> set[str]:
        """Judge the busy workers again, and give the engines that are now to be asked for a count."""
        to_ask, is_wiped = set(), self._roll.is_wiped or followed.is_wiped
        readings = {name: each.read(followed.get(name), is_wiped) for name, each in self.counters.items()}
        for name, leaving in list(self.busy.items()):
            verdict, sending, engines = followed.get(name), self._roll.who_may_send(leaving), self._engines[name]
            if verdict and not (is_wiped or has_departed(verdict)) and self._hold not in holds_of(verdict.mark):
                raise RollbookError(f"{name} was uncordoned while it drained")
            now = judge_drain(name, sending, [readings[each] for each in engines])
            for engine in engines if now.phase == "busy" else ():
                if sending.awaited:
                    self.counters[engine].start_over(sending)
                elif not (self.counters[engine].question or readings[engine].unknown):
                    to_ask.add(engine)
            if now.phase != "busy":
                del self.busy[name]
            if now != self.known.get(name):
                self.known[name] = now
                self._progress(now)
        return to_ask

    async def ask(self, engines: Collection[str]) -> None:
        outcomes = await edit_marks(self._etcd, dict.fromkeys(sorted(engines), ask_again)) if engines else {}
        for name, outcome in outcomes.items():
            if isinstance(outcome, Edited):
                self.counters[name].question = outcome.mark.recount
            elif not isinstance(outcome, UnknownWorker | Unreachable):  # The watches tell of either.
                raise RollbookError(f"{name} could not be asked for its count: {outcome}")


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
        if is_wiped:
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
