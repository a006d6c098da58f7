"""Cordoning workers, and waiting until they are idle."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from rollbook.discovery.errors import Closed, RollbookError
from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.records import is_cordoned

from ..fleet.entries import Exclusion, Verdict, failure_of
from ..fleet.selector import ANY, Selector
from ..fleet.snapshot import Snapshot
from ..watching import watch
from .actions import cordon
from .target import Target, list_scope


class Draining(NamedTuple):
    worker: str
    phase: Literal["busy", "idle", "unknown"]
    """`unknown`: the worker is cordoned, but doesn't report its requests."""
    in_flight: int | None = None


async def drain(
    etcd: Etcd,
    worker: str | None = None,
    *,
    reason: str = "",
    force: bool = False,
    hold: str | None = None,
    duration: float | None = None,
    by: str | None = None,
    progress: Callable[[Draining], None] = lambda _: None,
    scope: str | None = None,
    where: Selector = ANY,
    dry_run: bool = False,
) -> list[Draining]:
    """Cordon, then wait until no worker is known to be busy. If cancelled, they stay cordoned."""
    outcomes = await cordon(
        etcd,
        worker,
        reason=reason,
        force=force,
        hold=hold,
        duration=duration,
        by=by,
        scope=scope,
        where=where,
        dry_run=dry_run,
    )
    if failed := next((outcome for outcome in outcomes if outcome.error), None):
        raise RollbookError(f"{failed.worker} could not be cordoned: {failed.error}")
    if dry_run:
        planned = [Draining(outcome.worker, "unknown") for outcome in outcomes]
        for draining in planned:
            progress(draining)
        return planned
    known: dict[str, Draining] = {}

    def finished(snapshot: Snapshot) -> bool:
        for name, *_ in outcomes:
            if (now := _draining(name, snapshot.get(name))) != known.get(name):
                known[name] = now
                progress(now)
        return all(each.phase != "busy" for each in known.values())

    namespace = Target(worker, scope, where).namespace
    if not finished(cordoned := await list_scope(etcd, namespace)):
        async with watch(etcd, namespace) as fleet:
            caught_up = False  # A shared watch may not have seen the cordon yet.
            async for snapshot in fleet:
                caught_up = caught_up or snapshot.revision > cordoned.revision or snapshot.status != "live"
                if caught_up and snapshot.status == "live" and finished(snapshot):
                    break
            else:
                raise Closed("the connection closed during the drain")
    return sorted(known.values())


def _draining(name: str, verdict: Verdict | None) -> Draining:
    if verdict is None or (isinstance(verdict, Exclusion) and verdict.state == "gone" and failure_of(verdict)):
        return Draining(name, "idle", 0)
    if not is_cordoned(verdict.mark):
        raise RollbookError(f"{name} was uncordoned while it drained")
    if not (verdict.lifecycle and verdict.lifecycle.counts_requests):
        return Draining(name, "unknown")
    return Draining(name, "idle" if verdict.lifecycle.in_flight == 0 else "busy", verdict.lifecycle.in_flight)
