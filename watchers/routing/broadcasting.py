"""Calling every worker of one snapshot, and knowing who answered."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import anyio

from rollbook.discovery._support.rpc import guarded
from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import InvalidInput

from ..fleet.entries import Exclusion, Worker, incarnation_of
from ..fleet.index import matching
from ..fleet.selector import ANY, Selector
from ..fleet.snapshot import Snapshot
from ..watching import Watch
from .selection import NoMatch, no_match, not_a_selector

T = TypeVar("T")

# The other members of a group that rests are excluded as waiting.
_RESTING = ("paused", "cordoned", "waiting")


@dataclass(frozen=True, slots=True)
class Outcome(Generic[T]):
    """One worker's value, or its error."""

    worker: Worker
    value: T | None = None
    error: Exception | None = None
    seconds: float = 0


@dataclass(frozen=True)
class BroadcastResult(Generic[T]):
    """What each worker answered, and who was missed."""

    revision: int
    outcomes: dict[str, Outcome[T]]
    """One for every worker that was to be called, by name."""
    skipped: dict[str, str]
    """Why each other matching worker was not called."""
    joined: list[str]
    """Workers that came or restarted meanwhile, and so may have missed the call."""
    left: list[str]
    stale: str = ""
    """Why the list of workers could not be trusted. Anyone who came since etcd last confirmed it was missed."""
    allow_missed: bool = False
    combined: Any = None

    @property
    def ok(self) -> bool:
        """Every call succeeded, and nobody was missed."""
        return not (self.errors or self.stale or ((self.skipped or self.joined) and not self.allow_missed))

    @property
    def values(self) -> dict[str, T]:
        return {name: each.value for name, each in self.outcomes.items() if each.error is None}  # type: ignore[misc]

    @property
    def errors(self) -> dict[str, Exception]:
        return {name: each.error for name, each in self.outcomes.items() if each.error is not None}


async def broadcast(
    fleet: Watch,
    call: Callable[..., Awaitable[T]],
    where: Selector = ANY,
    *,
    arguments: Callable[[Worker], Mapping[str, Any]] | None = None,
    concurrency: int = 100,
    timeout: float = 30,
    min_workers: int = 1,
    include_resting: bool = False,
    allow_missed: bool = False,
    combine: Callable[[dict[str, T]], object] | None = None,
    progress: Callable[[Outcome[T], int], None] | None = None,
) -> BroadcastResult[T]:
    """Run `call(worker, **arguments(worker))` for each matching worker. One failure spoils no other.

    `timeout` covers both the wait for `min_workers`, which raises `NoMatch`, and the calls.
    `include_resting` adds paused and cordoned workers. `combine` gets the values of those that succeeded.
    With `allow_missed`, the result is `ok` though workers were skipped, or came meanwhile.
    `progress` gets each outcome, and how many there will be.
    """
    if not isinstance(where, Selector):
        raise not_a_selector(where)
    if concurrency < 1:
        raise InvalidInput("concurrency must be at least 1")
    deadline = anyio.current_time() + timeout
    snapshot, targets = fleet.current, dict[str, Worker]()

    def has_enough(now: Snapshot) -> bool:
        nonlocal snapshot, targets
        snapshot, targets = now, _targets(now, where, include_resting)
        return len(targets) >= min_workers

    with suppress(TimeoutError):
        await fleet.wait_for(has_enough, timeout)
    if len(targets) < min_workers:
        raise NoMatch(f"only {len(targets)} of {min_workers} workers came") if targets else no_match(snapshot, where)

    outcomes: dict[str, Outcome[T]] = {}
    started: dict[str, float] = {}
    waiting = iter(sorted(targets))

    def finish(name: str, value: T | None, error: Exception | None) -> None:
        seconds = time.monotonic() - started[name] if name in started else 0
        outcomes[name] = Outcome(targets[name], value, error, seconds)
        if progress:
            progress(outcomes[name], len(targets))

    async def work() -> None:
        for name in waiting:
            started[name], worker = time.monotonic(), targets[name]
            try:
                value = await guarded(call(worker, **arguments(worker)) if arguments else call(worker))
            except Exception as error:
                finish(name, None, error)
            else:
                finish(name, value, None)

    with anyio.CancelScope(deadline=deadline):
        await gather([work] * min(concurrency, len(targets)))
    for name in targets.keys() - outcomes.keys():
        finish(name, None, TimeoutError(f"{'no answer' if name in started else 'not called'} within {timeout:g} s"))

    last = fleet.current
    after = targets if last is snapshot else _targets(last, where, include_resting)
    out = _out_of_service(snapshot, where)
    known = {name: incarnation_of(each) for name, each in (out | targets).items()}
    # One that is still loading, or was cordoned on arrival, has missed the call too.
    came = {name for name, each in _out_of_service(last, where).items() if known.get(name) != incarnation_of(each)}
    came.update(name for name in after if name not in targets or after[name].incarnation != targets[name].incarnation)
    doubted = snapshot if snapshot.status != "live" else last
    result = BroadcastResult(
        snapshot.revision,
        dict(sorted(outcomes.items())),
        skipped={name: f"{each.state}: {each.reason}" for name, each in sorted(out.items()) if name not in targets},
        joined=sorted(came),
        left=sorted(targets.keys() - after.keys() - came),
        stale="" if doubted.status == "live" else doubted.error or "the watch has ended",
        allow_missed=allow_missed,
    )
    return replace(result, combined=combine(result.values)) if combine else result


def _out_of_service(snapshot: Snapshot, where: Selector) -> dict[str, Exclusion]:
    """The workers that match, or may once they have a card, and are not routable."""
    return {
        name: each for name, each in snapshot.excluded.items() if _may_serve(each) and where.judge(each) is not False
    }


def _may_serve(exclusion: Exclusion) -> bool:
    """Not a helper, a headless member, a bad record or a mark that was left behind."""
    group = exclusion.lifecycle.group if exclusion.lifecycle else None
    return bool(exclusion.url or exclusion.worker) and exclusion.state != "helper" and not (group and group.headless)


def _targets(snapshot: Snapshot, where: Selector, include_resting: bool) -> dict[str, Worker]:
    targets = matching(snapshot, where)
    for name, each in snapshot.excluded.items() if include_resting else ():
        if each.state in _RESTING and each.worker and each.url and _may_serve(each) and where.matches(each.worker):
            targets[name] = each.worker
    return targets
