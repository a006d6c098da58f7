"""`restart`: taking a selection through its restarts, a few workers at a time."""

import itertools
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from msgspec.structs import replace

from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import InvalidInput, RollbookError, UnknownWorker
from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.holds import holds_of
from rollbook.discovery.format.records import Mark
from rollbook.discovery.registrar.worker_keys import keyspace

from ...fleet.entries import Verdict
from ...fleet.selector import ANY, Selector
from ...fleet.snapshot import Snapshot
from ...watching import Watch, watch
from ..budgets import Budgets
from ..excerpt import Excerpt, read_excerpt
from ..target import Choice, Target, list_scope, require
from .passage import DONE_BEFORE, Passage, Rollout, Step, edit_all
from .stamps import Stamps, duty_digest
from .turns import HOLD, taking_turns
from .units import Returns, has_left, label_of, units_of


async def restart(
    etcd: Etcd,
    worker: str | None = None,
    *,
    scope: str | None = None,
    where: Selector = ANY,
    max_unavailable: int = 1,
    command: str | None = None,
    restarts: bool = True,
    timeout: float = 1800,
    force: bool = False,
    allow_unproved: bool = False,
    from_start: bool = False,
    reason: str = "",
    progress: Callable[[Step], None] = lambda _: None,
    dry_run: bool = False,
) -> list[Step]:
    """Restart each worker once it is proved idle: by its sidecar, or by running the shell `command` here.

    With `restarts=False` the command need not restart it. Each wait may take `timeout` seconds. It stops at the
    first failure, and the same call then carries on where that one ended.
    """
    require(bool, "True or False", force=force, allow_unproved=allow_unproved, restarts=restarts, dry_run=dry_run)
    if not (isinstance(max_unavailable, int) and max_unavailable >= 1 and 0 < timeout <= math.inf):
        raise InvalidInput("max_unavailable must be a whole number, 1 or more, and the timeout above 0")
    if not (command.strip() if command is not None else restarts):
        raise InvalidInput("the command is empty" if restarts else "with no restart, there must be a command to run")
    target = Target(worker, scope, where)
    stamps = Stamps(str(target), command, restarts)
    async with _listed_and_watched(etcd, target.namespace) as (listed, fleet):
        choice = _choose(target, listed, stamps, from_start)
        units = sorted(units_of(listed, choice.chosen), key=lambda unit: not any(map(stamps.is_begun, unit)))
        _refuse_the_hopeless(units, target, command)
        ends = [Step(name, "unsure", "it has no card yet, so it may or may not match") for name in choice.unsure]
        if dry_run and not force:
            _foresee_budgets(listed, units)
        for unit in units if dry_run else ():
            is_done = not from_start and all(map(stamps.is_done, unit))
            ends.append(Step(label_of(unit), "skipped", DONE_BEFORE) if is_done else Step(label_of(unit), "planned"))
        for step in ends:
            progress(step)
        if dry_run:
            return ends
        if from_start:
            await _clear_stamps(etcd, target, stamps)
            await fleet.wait_for(lambda now: not any(map(stamps.read, now.verdicts())), timeout)
        async with taking_turns(etcd, fleet, target, reason, force) as turns:
            returns = Returns(listed, stamps)
            rollout = Rollout(etcd, fleet, turns, stamps, returns, command, restarts, allow_unproved, timeout, progress)
            ends += await _run(rollout, units, max_unavailable)
    await _clear_stamps(etcd, target, stamps)
    return ends


@asynccontextmanager
async def _listed_and_watched(etcd: Etcd, scope: str) -> AsyncIterator[tuple[Snapshot, Watch]]:
    """A new watch has just made a list. One that was open already, or starts from the disk cache, may be behind."""
    revision = await etcd.attempt(lambda link: link.revision(keyspace(etcd).everything[0]))
    async with watch(etcd, scope) as fleet:
        now = fleet.current
        is_fresh = now.status == "live" and fleet.applied_revision >= revision
        is_fresh = is_fresh and not any(each.unconfirmed for each in now.verdicts())
        yield now if is_fresh else await list_scope(etcd, scope), fleet


def _choose(target: Target, listed: Snapshot, stamps: Stamps, from_start: bool) -> Choice:
    """What an interrupted run began with is chosen too, though it may be away, or match no longer."""
    begun = [each for each in listed.verdicts() if stamps.is_begun(each) and not (from_start and has_left(each))]
    try:
        chosen, unsure = target.choose(listed)
    except UnknownWorker:
        if not begun:
            raise
        chosen, unsure = [], []
    names = {each.name for each in begun}
    return Choice([*begun, *(each for each in chosen if not has_left(each))], sorted({*unsure} - names))


def _refuse_the_hopeless(units: list[list[Verdict]], target: Target, command: str | None) -> None:
    if not units:
        raise UnknownWorker(f"{target} has no worker that is registered")
    for each in itertools.chain(*units) if command is None else ():
        if not (has_left(each) or (each.lifecycle and each.lifecycle.restartable)):
            raise InvalidInput(f"no sidecar launched the engine of {each.name}, so restarting it takes --exec")


def _foresee_budgets(listed: Snapshot, units: list[list[Verdict]]) -> None:
    """Where the rollout first brings a worker back, as after an interrupted run, the budget can't be told yet."""
    out = [each for each in itertools.chain(*units) if each.name in listed.excluded]
    returning = {duty_digest(each) for each in out if holds_of(each.mark).keys() <= {HOLD}} - {""}
    budgets = Budgets(listed)
    for unit in units:
        if returning.isdisjoint(map(duty_digest, unit)):
            budgets.check([each.name for each in unit])


async def _run(rollout: Rollout, units: list[list[Verdict]], at_once: int) -> list[Step]:
    """After a failure no further unit begins, and those that have begun are seen to their end."""
    fleet, turns, waiting = rollout.fleet, rollout.turns, iter(units)
    seen, done, ends = fleet.current, set[str](), []

    def note_done(snapshot: Snapshot) -> None:
        """Remembered, since a second run of the same command may end first, and clear the stamps."""
        nonlocal seen
        older, seen = seen, snapshot
        done.update(each for each in snapshot.changes_since(older).verdict_names() if is_done(snapshot.get(each)))

    async def work() -> None:
        for unit in waiting:
            try:
                ends.append(await Passage(rollout, unit).run(done))
            except RollbookError as error:
                turns.stop(error)
            if turns.failure:
                return

    is_done = rollout.stamps.is_done
    done.update(each.name for each in seen.verdicts() if is_done(each))
    with fleet._view.listening(note_done):
        await gather([work] * min(at_once, len(units)))
    if turns.failure:
        raise turns.failure
    return ends


async def _clear_stamps(etcd: Etcd, target: Target, stamps: Stamps) -> None:
    def edit(mark: Mark) -> Mark:
        return replace(mark, rollout="") if stamps.is_ours(mark.rollout) else mark

    listed = await read_excerpt(etcd, target.namespace, Excerpt.add_marked_or_leaving)
    await edit_all(etcd, {each.name: edit for each in listed.verdicts() if each.mark and edit(each.mark) != each.mark})
