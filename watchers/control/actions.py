"""An operator's actions on one worker, or on all that a scope and a selector match."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import UnionType
from typing import NamedTuple

from msgspec.structs import replace

from rollbook.discovery._support.tasks import gather
from rollbook.discovery._support.telemetry import tracer
from rollbook.discovery.errors import InvalidInput, RollbookError, UnknownWorker
from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.keys import format_scope, parse_scope, scopes_of
from rollbook.discovery.format.records import Mark
from rollbook.discovery.format.taints import checked_taints
from rollbook.discovery.registrar import marks
from rollbook.discovery.registrar.worker_keys import keyspace

from ..fleet.entries import Verdict, as_worker, duty, group_of
from ..fleet.lookup import find, scope_of
from ..fleet.selector import ANY, Selector
from ..fleet.snapshot import Snapshot
from ..sources.listing import list_once

_AT_ONCE = 16


class WouldEmpty(RollbookError):
    """The change would leave a model with no worker of some role. Nothing was changed."""


@dataclass(frozen=True)
class Target:
    """Whom an action is for: one worker, or else a scope, a selector or both.

    A value that could stand for more workers than the caller meant is refused, not read as "not given".
    """

    worker: str | None
    scope: str | None
    where: Selector

    def __post_init__(self) -> None:
        _require(str | None, "text", worker=self.worker, scope=self.scope)
        _require(Selector, "a Selector", where=self.where)
        if "" in (self.worker, self.scope):
            raise InvalidInput(f"the {'worker' if self.worker == '' else 'scope'} is empty; give one, or leave it out")
        if self.where.prefer:
            raise InvalidInput("a preference leaves no worker out; choose workers by taint or avoid")
        if bool(self.worker) == bool(self.scope or self.where.narrows):
            raise InvalidInput("name one worker, or else give a scope or a selector")

    @property
    def namespace(self) -> str:
        """What to list, since a model's other workers may be on other endpoints. Empty for everything."""
        return format_scope(parse_scope(scope_of(self.worker) if self.worker else self.scope)[:1])


def _require(kind: type | UnionType, described: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {described}, not {type(value).__name__}")


class ActionResult(NamedTuple):
    """What an action did to one worker. With a single worker named, its error is raised instead."""

    worker: str
    changed: bool
    error: str = ""


async def taint(
    etcd: Etcd,
    worker: str | None = None,
    *,
    add: Iterable[str] = (),
    remove: Iterable[str] = (),
    set: Iterable[str] | None = None,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[ActionResult]:
    """Edit the operator's taints. The worker's own are neither changed nor hidden."""
    added, removed = checked_taints(add), checked_taints(remove)
    base = None if set is None else checked_taints(set)

    def edit(mark: Mark) -> Mark:
        return replace(mark, taints=((mark.taints if base is None else base) | added) - removed)

    def check(_: Snapshot, chosen: list[Verdict]) -> None:
        if worker and (found := as_worker(chosen[0])):
            own = found.taints - (found.mark.taints if found.mark else frozenset())
            if stuck := own & removed:
                raise InvalidInput(f"{min(stuck)!r} is the worker's own taint; only the worker can remove it")

    return await _act(etcd, "taint", edit, Target(worker, scope, where), dry_run, check)


async def cordon(
    etcd: Etcd,
    worker: str | None = None,
    *,
    reason: str = "",
    force: bool = False,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[ActionResult]:
    """Stop new requests. Raises `WouldEmpty` where that leaves a model unserved, unless forced."""
    _require(str, "text", reason=reason)
    _require(bool, "True or False", force=force)
    now = round(time.time(), 3)

    def edit(mark: Mark) -> Mark:
        return replace(mark, cordoned=True, reason=reason or mark.reason, since=mark.since or now)

    return await _act(etcd, "cordon", edit, Target(worker, scope, where), dry_run, None if force else _refuse_emptying)


async def uncordon(
    etcd: Etcd,
    worker: str | None = None,
    *,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[ActionResult]:
    def edit(mark: Mark) -> Mark:
        return replace(mark, cordoned=False, reason="", since=0)

    return await _act(etcd, "uncordon", edit, Target(worker, scope, where), dry_run)


async def clear_marks(
    etcd: Etcd,
    worker: str | None = None,
    *,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[ActionResult]:
    """Lift the cordon and the operator's taints, also of a worker that has gone."""
    return await _act(etcd, "clear_marks", marks.clear, Target(worker, scope, where), dry_run)


async def list_scope(etcd: Etcd, scope: str) -> Snapshot:
    return await etcd.attempt(lambda link: list_once(link, keyspace(etcd), parse_scope(scope)))


def _choose(snapshot: Snapshot, target: Target) -> list[Verdict]:
    if worker := target.worker:
        found = find(snapshot, worker)
        if found.name.count("/") > 1:
            raise InvalidInput(f"{found.name} is a bad record, not a worker")
        return [found]
    scope, where = parse_scope(target.scope), target.where
    chosen = [
        verdict
        for verdict in snapshot.verdicts()
        if scope in scopes_of(verdict.name)
        and (
            where.matches(each)
            if (each := as_worker(verdict))
            else (verdict.lifecycle or verdict.mark) and not where.narrows
        )
    ]
    if not chosen:
        raise UnknownWorker(
            f"{'.'.join(scope) or 'the fleet'} has no worker" + (f" that matches {where}" if where.narrows else "")
        )
    return sorted(chosen, key=lambda verdict: verdict.name)


def _refuse_emptying(snapshot: Snapshot, chosen: list[Verdict]) -> None:
    leaving = {verdict.name for verdict in chosen}
    for verdict in chosen:
        if (group := group_of(snapshot.groups, verdict)) and verdict.name in group.members:
            leaving.update(group.members)
    left = Counter(map(duty, snapshot.workers.values()))
    left.subtract(duty(snapshot.workers[name]) for name in leaving if name in snapshot.workers)
    if emptied := [
        f"{model!r} in {namespace} ({role})" for (namespace, model, role), n in sorted(left.items()) if not n
    ]:
        raise WouldEmpty(f"this leaves no worker for {', '.join(emptied)}")


async def _act(
    etcd: Etcd,
    action: str,
    edit: marks.Edit,
    target: Target,
    dry_run: bool,
    check: Callable[[Snapshot, list[Verdict]], None] | None = None,
) -> list[ActionResult]:
    _require(bool, "True or False", dry_run=dry_run)
    with tracer.start_as_current_span(f"rollbook.{action}", attributes={"dry_run": dry_run}) as span:
        snapshot = await list_scope(etcd, target.namespace)
        chosen = _choose(snapshot, target)
        span.set_attribute("workers", len(chosen))
        if check:
            check(snapshot, chosen)
        outcomes: list[ActionResult] = []
        names = (verdict.name for verdict in chosen)

        async def work() -> None:
            for name in names:
                try:
                    outcomes.append(ActionResult(name, await marks.edit_mark(etcd, name, edit, dry_run=dry_run)))
                except RollbookError as error:
                    if target.worker:
                        raise
                    outcomes.append(ActionResult(name, False, str(error)))

        await gather([work] * min(_AT_ONCE, len(chosen)))
        return sorted(outcomes)
