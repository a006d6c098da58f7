"""One worker's, or one group's, way through a rollout: hold, drain, restart, return."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import anyio
from msgspec.structs import replace

from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import RollbookError, UnknownWorker
from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.holds import holds_of
from rollbook.discovery.format.records import Mark, is_cordoned
from rollbook.discovery.frontends.drain_rule import Draining
from rollbook.discovery.registrar.desired import is_headless
from rollbook.discovery.registrar.mark_plan import Edit
from rollbook.discovery.registrar.marks import Edited, edit_marks

from ...fleet.entries import Verdict, as_worker, incarnation_of
from ...fleet.snapshot import Snapshot
from ...watching import Watch
from ..holding import Held
from ..proof import ask_again, prove_idle
from .command import run_for
from .stamps import Stamps, any_stamp, duty_digest
from .turns import HOLD, Turns
from .units import Returns, has_left, label_of

Stage = Literal["planned", "skipped", "waiting", "draining", "restarting", "returning", "done", "held", "unsure"]
DONE_BEFORE = "another run of the same command has done it"


class Step(NamedTuple):
    """Where the restart of one worker, or of a group, stands."""

    worker: str
    stage: Stage
    """`held`: the rollout has ended early, and leaves it cordoned."""
    note: str = ""


class Unproved(RollbookError):
    """A drain ended without proof, so the worker was not restarted."""


@dataclass(frozen=True)
class Rollout:
    """What the passages of one `restart` share."""

    etcd: Etcd
    fleet: Watch
    turns: Turns
    stamps: Stamps
    returns: Returns
    command: str | None
    restarts: bool
    allow_unproved: bool
    timeout: float
    progress: Callable[[Step], None]


class Passage:
    """If it ends early, a unit that nothing was done to goes back into service. Any other stays held, and says so."""

    def __init__(self, rollout: Rollout, unit: list[Verdict]) -> None:
        self._rollout, self._unit = rollout, unit
        self._names = [each.name for each in unit]
        self._step = Step(label_of(unit), "planned")
        self._is_touched = any(_was_left_midway(rollout.fleet.current.get(name)) for name in self._names)

    async def run(self, done: set[str]) -> Step:
        turns, now = self._rollout.turns, self._rollout.fleet.current
        if not (self._is_touched or done >= {*self._names}) and all(has_left(now.get(name)) for name in self._names):
            self._report("unsure", "it is no longer registered")
            return self._step
        try:
            held = await turns.take(self._names, done, partial(self._report, "waiting"))
            if held:
                await self._pass(held)
        except BaseException:
            if turns.may_hold(self._names):
                await self._give_up()
            raise
        self._report("done" if held else "skipped", "" if held else DONE_BEFORE)
        return self._step

    async def _pass(self, held: Held) -> None:
        now = [held.listed.get(each.name) or each for each in self._unit]
        self._is_touched = any(map(_was_left_midway, now))
        outgoing = {each.name: self._outgoing(each) for each in now if self._rollout.restarts}
        present = [each for each in now if not has_left(each)]
        if due := [each for each in present if outgoing.get(each.name) in (None, incarnation_of(each))]:
            await self._drain(held, [each.name for each in present])
            due = await self._as_they_are(due, held)
            outgoing |= {each.name: incarnation_of(each) for each in due if self._rollout.restarts}
            await self._restart(due)
            if not self._rollout.restarts:
                await self._until_cards_are_new(due)
        with self._patience():
            await self._rollout.fleet.wait_for(partial(self._is_back, outgoing))
        with anyio.CancelScope(shield=True):
            await self._finish()

    def _outgoing(self, verdict: Verdict) -> str:
        """The incarnation that must end. An interrupted run may have begun a new one, which counts unless it failed."""
        stamp, state = self._rollout.stamps.read(verdict), verdict.lifecycle and verdict.lifecycle.state
        carries_on = stamp and stamp.stage == "begun" and (state in ("starting", "ready") or has_left(verdict))
        return stamp.incarnation if stamp and carries_on else incarnation_of(verdict)

    async def _drain(self, held: Held, names: list[str]) -> None:
        def show(now: Draining) -> None:
            if now.phase == "busy":
                self._report("draining", f"waiting for {', '.join(now.waiting_for)}")

        self._report("draining")
        with self._patience():
            drained = await prove_idle(self._rollout.etcd, held, names, HOLD, show)
        # A sidecar waits for its engine once more, by its connections or by the clock. A headless member's can't.
        has_headless = any(each.lifecycle and is_headless(each.lifecycle) for each in self._unit)
        sidecars_wait = not (self._rollout.command or has_headless)
        for each in drained:
            will_do = each.phase == "idle" or (each.frontends_let_go and sidecars_wait)
            if not (will_do or self._rollout.allow_unproved):
                raise Unproved(f"{each.worker} may still have requests, so it was not restarted: {each.note}")

    async def _as_they_are(self, due: list[Verdict], held: Held) -> list[Verdict]:
        """An engine that restarted by itself during the drain must not pass for our restart."""
        fleet = self._rollout.fleet
        with self._patience():
            now = await fleet.wait_for(lambda _: fleet.applied_revision >= held.revision)
        return [each if (new := now.get(each.name)) is None or has_left(new) else new for each in due]

    async def _restart(self, due: list[Verdict]) -> None:
        command = self._rollout.command

        def begin(verdict: Verdict, mark: Mark) -> Mark:
            if HOLD not in holds_of(mark):
                raise RollbookError("it was uncordoned just before its restart")
            incarnation = incarnation_of(verdict)
            stamp = self._rollout.stamps.text("begun", duty_digest(verdict), incarnation)
            return replace(mark, rollout=stamp, restart="" if command else incarnation)

        self._is_touched = True
        self._report("restarting")
        await edit_all(self._rollout.etcd, {each.name: partial(begin, each) for each in due})
        if command:
            engines = {each.url or each.name: each for each in reversed(due)}
            with self._patience():
                await gather(partial(run_for, command, each) for each in engines.values())

    async def _until_cards_are_new(self, due: list[Verdict]) -> None:
        """Or a worker would return with the version of its old weights. A sidecar looks again before it answers."""
        rollout = self._rollout
        lifecycles = {each.name: each.lifecycle for each in due if each.lifecycle and _may_answer(each)}
        marks = await edit_all(rollout.etcd, dict.fromkeys(lifecycles, ask_again))
        # Of those that don't count their requests, only a sidecar answers.
        all_answer = all(each.counts_requests for each in lifecycles.values())
        with self._patience(), anyio.move_on_after(None if all_answer else rollout.etcd.timing.call_timeout):
            await rollout.fleet.wait_for(lambda now: all(_has_answered(now.get(name), marks[name]) for name in marks))

    def _is_back(self, outgoing: dict[str, str], now: Snapshot) -> bool:
        if not self._rollout.command and (left := [name for name in self._names if has_left(now.get(name))]):
            raise RollbookError(f"{left[0]} did not come back: its sidecar has ended; see its log")
        if lacks := now.error or self._rollout.returns.lack(now, self._unit, outgoing):
            self._report("returning", lacks)
        return not lacks

    async def _finish(self) -> None:
        rollout, now = self._rollout, self._rollout.fleet.current

        def done(mark: Mark) -> Mark:
            return replace(rollout.turns.release(mark), restart="", rollout=rollout.stamps.text("done"))

        successors = [rollout.returns.successor(now, each) for each in self._unit if has_left(now.get(each.name))]
        await edit_all(rollout.etcd, dict.fromkeys([*filter(None, successors), *self._names], done))

    async def _give_up(self) -> None:
        if not self._is_touched:
            with anyio.move_on_after(self._rollout.etcd.timing.call_timeout, shield=True), suppress(RollbookError):
                await edit_all(self._rollout.etcd, dict.fromkeys(self._names, self._rollout.turns.release))
                return
        lift = f"rollbook uncordon {self._names[0]} --hold {HOLD}{', and so for each member' * (len(self._names) > 1)}"
        self._report("held", f"run the same command again to carry on, or lift the hold: {lift}")

    @contextmanager
    def _patience(self) -> Iterator[None]:
        with anyio.move_on_after(self._rollout.timeout) as scope:
            yield
        if scope.cancelled_caught:
            name, stage, note = self._step
            raise RollbookError(f"{name} is still {stage} after {self._rollout.timeout:g} s{note and ': '}{note}")

    def _report(self, stage: Stage, note: str = "") -> None:
        if (step := Step(self._step.worker, stage, note)) != self._step:
            self._step = step
            self._rollout.progress(step)


def _may_answer(verdict: Verdict) -> bool:
    """Release 0.1.0 takes no questions, and one that neither counts nor tells a version is not worth a wait."""
    lifecycle, worker = verdict.lifecycle, as_worker(verdict)
    if lifecycle is None or lifecycle.counted_for is None:
        return False
    return lifecycle.counts_requests or bool(worker and worker.weight_version)


def _has_answered(verdict: Verdict | None, asked: Mark) -> bool:
    """Or never will, since it has gone or is in service again."""
    if not (verdict and verdict.lifecycle and is_cordoned(verdict.mark)):
        return True
    return (verdict.lifecycle.counted_for or 0) >= asked.recount


def _was_left_midway(verdict: Verdict | None) -> bool:
    """By any rollout. Such a worker may have half of its new weights."""
    stamp = any_stamp(verdict)
    return bool(verdict and stamp and stamp.stage == "begun" and HOLD in holds_of(verdict.mark))


async def edit_all(etcd: Etcd, edits: dict[str, Edit]) -> dict[str, Mark]:
    """Any failure is raised, but for a worker that has gone."""
    outcomes = await edit_marks(etcd, edits)
    for name, outcome in sorted(outcomes.items()):
        if not isinstance(outcome, Edited | UnknownWorker):
            raise RollbookError(f"{name}: {outcome}")
    return {name: outcome.mark for name, outcome in outcomes.items() if isinstance(outcome, Edited)}
