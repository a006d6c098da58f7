"""Cordoning workers, and proving that they are idle."""

import operator
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
from msgspec.structs import replace

from rollbook.discovery.errors import RollbookError
from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.holds import without_holds
from rollbook.discovery.format.records import Mark
from rollbook.discovery.frontends.drain_rule import Draining
from rollbook.discovery.registrar.mark_plan import Edit
from rollbook.discovery.registrar.marks import edit_marks

from ..fleet.selector import ANY, Selector
from ..fleet.snapshot import Snapshot
from ..watching import watch
from .budgets import WouldEmpty
from .holding import Held, hold_out, placing
from .proof import engines_of, prove_idle
from .target import Target, require

Progress = Callable[[Draining], None]

# In case the drain is killed before it can lift them.
_MATES_HOLD_LASTS = 3600.0


async def drain(
    etcd: Etcd,
    worker: str | None = None,
    *,
    reason: str = "",
    force: bool = False,
    wait: bool = False,
    hold: str | None = None,
    duration: float | None = None,
    by: str | None = None,
    progress: Progress = lambda _: None,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[Draining]:
    """Cordon, then wait until each worker is proved idle, or never can be. If cancelled, they stay cordoned.

    With `wait`, it waits until the budgets allow the cordon, and doesn't raise `WouldEmpty`.
    """
    require(bool, "True or False", wait=wait)
    target = Target(worker, scope, where)
    place, name = placing(target, hold, reason, duration, by), target.hold_name(hold)
    async with _holding_mates(etcd, target, by) as mates:

        def plan(listed: Snapshot, chosen: list[str]) -> dict[str, Edit]:
            if dry_run:
                return dict.fromkeys(chosen, place)
            return mates.plan(listed, chosen) | dict.fromkeys(chosen, calling_the_roll(place))

        async def cordon() -> Held:
            return await hold_out(etcd, target, plan, force=force, dry_run=dry_run)

        held = await (_when_allowed(etcd, target, cordon, progress) if wait and not dry_run else cordon())
        require_held(held)
        chosen = [each.worker for each in held.results if not each.unsure and each.worker not in mates.names]
        drained = [
            Draining(each.worker, "unknown", note=each.note, is_cordoned=False) for each in held.results if each.unsure
        ]
        drained += [Draining(each, "unknown") for each in chosen if dry_run]
        for each in drained:
            progress(each)
        if not dry_run:
            async with _telling_of_giving_up(etcd, chosen, progress) as noting:
                drained += await prove_idle(etcd, held, chosen, name, noting)
        return sorted(drained)


def calling_the_roll(place: Edit) -> Edit:
    """The mark then changes even if the hold was there, so that every frontend reports."""

    def edit(mark: Mark) -> Mark:
        return replace(place(mark), drain_since=max(round(time.time(), 3), mark.drain_since + 0.001))

    return edit


def require_held(held: Held) -> None:
    if failed := next((each for each in held.results if each.error), None):
        raise RollbookError(f"{failed.worker} could not be cordoned: {failed.error}")


async def _when_allowed(etcd: Etcd, target: Target, cordon: Callable[[], Awaitable[Held]], progress: Progress) -> Held:
    with suppress(WouldEmpty):  # The watch costs a list of the namespace.
        return await cordon()
    told = ""
    async with watch(etcd, target.namespace) as fleet:
        while True:
            seen = fleet.current
            try:
                return await cordon()
            except WouldEmpty as refusal:
                if told != (told := str(refusal)):
                    progress(Draining(str(target), "busy", waiting_for=(f"the budget: {refusal}",), is_cordoned=False))
            await fleet.wait_for(partial(operator.is_not, seen))
            await anyio.sleep(etcd.timing.longest_backoff / 4)  # Each try lists the namespace.


@asynccontextmanager
async def _telling_of_giving_up(etcd: Etcd, workers: list[str], progress: Progress) -> AsyncIterator[Progress]:
    """The marks of those that are still busy at the end stop saying that a drain runs, unless a newer one does."""
    busy, began = set(workers), time.time()

    def note(now: Draining) -> None:
        if now.phase != "busy":
            busy.discard(now.worker)
        progress(now)

    def give_up(mark: Mark) -> Mark:
        return replace(mark, drain_since=0) if mark.drain_since <= began else mark

    try:
        yield note
    finally:
        await _tidy_up(etcd, busy, give_up)


async def _tidy_up(etcd: Etcd, workers: set[str], edit: Edit) -> None:
    """Also when the drain is cancelled, as far as etcd allows."""
    if workers:
        with anyio.move_on_after(etcd.timing.call_timeout, shield=True):
            await edit_marks(etcd, dict.fromkeys(workers, edit))


class _Mates:
    """The other members of a drained worker's group. Their engines have its requests, and count only under a hold."""

    def __init__(self, target: Target, by: str | None) -> None:
        self.hold = f"drain:{secrets.token_hex(3)}"
        self.names: set[str] = set()
        self._place = calling_the_roll(placing(target, self.hold, "its group is being drained", _MATES_HOLD_LASTS, by))

    def plan(self, listed: Snapshot, chosen: Iterable[str]) -> dict[str, Edit]:
        self.names = {engine for name in chosen for engine in engines_of(listed, name)}.difference(chosen)
        return dict.fromkeys(self.names, self._place)


@asynccontextmanager
async def _holding_mates(etcd: Etcd, target: Target, by: str | None) -> AsyncIterator[_Mates]:
    mates = _Mates(target, by)
    try:
        yield mates
    finally:
        await _tidy_up(etcd, mates.names, partial(without_holds, names=[mates.hold]))
