"""An operator's actions on one worker, or on all that a scope and a selector match."""

import time
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from rollbook.discovery._support.telemetry import tracer
from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.etcd import Etcd, Link, ops
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.format.holds import UNMARKED, holds_of, is_blank, without_holds
from rollbook.discovery.format.records import Hold, Mark, checked_weight
from rollbook.discovery.format.taints import checked_taints
from rollbook.discovery.registrar import marks
from rollbook.discovery.registrar.mark_plan import Edit, clear
from rollbook.discovery.registrar.worker_keys import keyspace

from ..fleet.entries import ModelKey, as_worker, has_departed, is_foreign, namespace_of
from ..fleet.selector import ANY, Selector
from ..fleet.snapshot import Snapshot
from .budgets import describe_holds
from .excerpt import Excerpt, read_excerpt
from .frontends import someone_keeps_marks
from .holding import hold_out, placing, whoami
from .target import ActionResult, Choice, Target, for_each, require

_UNKEPT = (
    "no `rollbook serve` with an operator's role is known, so Dynamo's frontends see it again if it wakes from sleep"
)


async def taint(
    etcd: Etcd,
    worker: str | None = None,
    *,
    add: Iterable[str] = (),
    remove: Iterable[str] = (),
    set: Iterable[str] | None = None,
    by: str | None = None,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[ActionResult]:
    """Edit the operator's taints. The worker's own are neither changed nor hidden."""
    added, removed = checked_taints(add), checked_taints(remove)
    base = None if set is None else checked_taints(set)

    def edit(mark: Mark) -> Mark:
        return replace(mark, taints=((mark.taints if base is None else base) | added) - removed)

    target = Target(worker, scope, where)

    def choose(snapshot: Snapshot) -> Choice:
        choice = target.choose(snapshot, with_departed=not (added or base))
        if worker and (found := as_worker(choice.chosen[0])):
            own = found.taints - (found.mark.taints if found.mark else frozenset())
            if stuck := own & removed:
                raise InvalidInput(f"{min(stuck)!r} is the worker's own taint; only the worker can remove it")
        return choice

    return await _edit_each(etcd, "taint", edit, by, target, dry_run, choose)


async def set_weight(
    etcd: Etcd,
    worker: str | None = None,
    *,
    weight: float | None,
    by: str | None = None,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[ActionResult]:
    """Override the weight that the worker registered with. None gives it its own again."""
    value, target = None if weight is None else checked_weight(weight), Target(worker, scope, where)
    choose = partial(target.choose, with_departed=value is None)
    return await _edit_each(etcd, "set_weight", lambda mark: replace(mark, weight=value), by, target, dry_run, choose)


async def cordon(
    etcd: Etcd,
    worker: str | None = None,
    *,
    reason: str = "",
    force: bool = False,
    hold: str | None = None,
    duration: float | None = None,
    by: str | None = None,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[ActionResult]:
    """Stop new requests, by placing a hold. It lasts until it is lifted, or for `duration` seconds.

    Raises `WouldEmpty` where that takes a model below its minimum, unless forced, however many operators act at once.
    """
    target = Target(worker, scope, where)
    place = placing(target, hold, reason, duration, by)
    held = await hold_out(etcd, target, lambda _, chosen: dict.fromkeys(chosen, place), force=force, dry_run=dry_run)
    foreign = {each.worker for each in held.results if is_foreign(held.listed.get(each.worker)) and not each.error}
    if not foreign or await someone_keeps_marks(etcd):
        return held.results
    return [each._replace(note=each.note or _UNKEPT) if each.worker in foreign else each for each in held.results]


async def uncordon(
    etcd: Etcd,
    worker: str | None = None,
    *,
    hold: str | None = None,
    by: str | None = None,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[ActionResult]:
    """Lift one hold. With none given: all of a named worker's, or else the one that a cordon by scope places."""
    target = Target(worker, scope, where)
    name = None if worker and hold is None else target.hold_name(hold)

    listed: set[tuple[str, Hold]] = set()

    def choose(snapshot: Snapshot) -> Choice:
        choice = target.choose(snapshot, with_departed=True)
        listed.update(each for verdict in choice.chosen for each in holds_of(verdict.mark).items())
        return choice

    def edit(mark: Mark) -> Mark:
        """A hold that was placed since the list stays, or a repeated write would lift what the caller never saw."""
        known = [each for each, placed in holds_of(mark).items() if (each, placed) in listed]
        return without_holds(mark, [each for each in known if name in (None, each)])

    return await _edit_each(etcd, "uncordon", edit, by, target, dry_run, choose, _holds_kept)


async def clear_marks(
    etcd: Etcd,
    worker: str | None = None,
    *,
    by: str | None = None,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[ActionResult]:
    """Lift every hold, and the operator's taints and weight, also of a worker that has gone."""
    target = Target(worker, scope, where)
    choose = partial(target.choose, with_departed=True)
    return await _edit_each(etcd, "clear_marks", clear, by, target, dry_run, choose)


async def prune_marks(
    etcd: Etcd, scope: str = "", *, older_than: float = 86400, dry_run: bool = False
) -> list[ActionResult]:
    """Clear the marks of workers that have been gone for this many seconds.

    A worker's absence counts from when `serve`, or an earlier prune, first saw it.
    """
    require(bool, "True or False", dry_run=dry_run)
    require(str, "text", scope=scope)
    require(int | float, "a number of seconds", older_than=older_than)
    if not older_than >= 0:
        raise InvalidInput("older_than must be 0 or more")
    listed = await read_excerpt(etcd, scope, Excerpt.add_marked_or_leaving)
    verdicts = {each.name: each for each in listed.verdicts() if each.mark}

    async def prune(name: str) -> ActionResult:
        now = time.time()

        def edit(mark: Mark) -> Mark:
            return UNMARKED if now - (mark.gone_since or now) >= older_than else mark

        if not has_departed(verdicts[name]):  # It is back, so its absence must not count later.
            await marks.edit_mark(etcd, name, lambda mark: mark, dry_run=dry_run)
            return ActionResult(name, False, note="it is back")
        _, mark = await marks.edit_mark(etcd, name, edit, dry_run=dry_run, only_if_gone=True)
        if is_blank(mark) and not mark.absorbed:
            return ActionResult(name, True)
        return ActionResult(name, False, note=f"it is known to be gone for only {max(0, now - mark.gone_since):.0f} s")

    due = [name for name, each in verdicts.items() if has_departed(each) or (each.mark and each.mark.gone_since)]
    return await for_each(due, prune)


async def clear_last_words(etcd: Etcd, scope: str = "", model: str = "") -> list[ModelKey]:
    """Remove what crashed workers have left behind, and give the namespace and name of each model that had any."""
    listed = await read_excerpt(etcd, scope, Excerpt.add_marked_or_leaving)
    keys, cleared = keyspace(etcd), list[ModelKey]()

    async def remove(link: Link, key: bytes) -> None:
        await link.txn([ops.delete(Span(key))], [ops.none_newer(Span(key), listed.revision)])

    for each in listed.excluded.values():
        if each.last_words and model in ("", each.last_words.model):
            await etcd.attempt(partial(remove, key=keys.key("lifecycle", each.name)))
            cleared.append((namespace_of(each.name), each.last_words.model))
    return sorted({each for each in cleared if each[1]})


async def _edit_each(
    etcd: Etcd,
    action: str,
    edit: Edit,
    by: str | None,
    target: Target,
    dry_run: bool,
    choose: Callable[[Snapshot], Choice],
    note: Callable[[Mark], str] = lambda _: "",
) -> list[ActionResult]:
    require(bool, "True or False", dry_run=dry_run)
    require(str | None, "text", by=by)
    who = (by or whoami()).encode(errors="replace").decode()
    with tracer.start_as_current_span(f"rollbook.{action}", attributes={"dry_run": dry_run}) as span:
        choice = choose(listed := await read_excerpt(etcd, target.namespace, target.add_to))
        span.set_attribute("workers", len(choice.chosen))
        names, unchanged = {each.name for each in choice.chosen}, {}
        if is_blank(edit(UNMARKED)):  # It only lifts.
            unmarked = {name for name in names if (found := listed.workers.get(name)) and not found.mark}
            unmarked -= {each.owner for each in listed.excluded.values()}
            unchanged = dict.fromkeys(unmarked, marks.Edited(False, UNMARKED))
        edits = dict.fromkeys(sorted(names - unchanged.keys()), edit)
        outcomes = await marks.edit_marks(etcd, edits, by=who, dry_run=dry_run)
        return target.results(outcomes | unchanged, choice.unsure, note)


def _holds_kept(mark: Mark) -> str:
    return f"it stays out: {describe_holds(kept)}" if (kept := holds_of(mark)) else ""
