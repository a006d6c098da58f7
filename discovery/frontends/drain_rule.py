"""Whether a drain is done. It does no I/O, and has no clock."""

from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple

from ..format.frontends import EVERY_WORKER, Frontend
from ..format.keys import format_scope, scopes_of

_MOST_NAMED = 5


class Leaving(NamedTuple):
    worker: str
    revision: int
    """Of the write that took it out of service, and called the roll."""
    group: str = ""


class Sending(NamedTuple):
    """Who may still send to a worker."""

    awaited: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()
    """Why waiting will never rule out some sender."""
    is_known: bool = False
    """A frontend is known to hold on, and is not just allowed for."""


class Reading(NamedTuple):
    """What is known of an engine's requests."""

    requests: int | None = None
    is_fresh: bool = False
    """It was taken after the last frontend had let go."""
    unknown: str = ""
    """Why no fresh reading will come."""


class Draining(NamedTuple):
    """How far the drain of one worker has come."""

    worker: str
    phase: Literal["busy", "idle", "unknown"]
    """`idle` is proved. `unknown`: there is nothing more to wait for, and yet no proof."""
    in_flight: int | None = None
    waiting_for: tuple[str, ...] = ()
    note: str = ""
    """Why it is unknown, and what could be shown."""
    frontends_let_go: bool = False
    """Every frontend that rollbook knows has reported that it sends nothing there, and has no request left."""
    is_cordoned: bool = True
    """False while it waits for the budget, and for a worker that was left alone."""


def who_may_send(leaving: Leaving, present: Iterable[Frontend], vanished: Iterable[Frontend]) -> Sending:
    """A frontend that moves between relays is listed twice for a while, and either report can clear it."""
    scopes = set(map(format_scope, scopes_of(leaving.worker)))
    names = {leaving.worker, leaving.group, EVERY_WORKER}
    cleared: set[str] = set()

    def holding_on(frontends: Iterable[Frontend]) -> dict[str, Frontend]:
        found = {}
        for each in frontends:
            if each.scope not in scopes or (each.applied >= leaving.revision and names.isdisjoint(each.using)):
                cleared.add(each.id)
            else:
                found[each.id] = each
        return found

    def lack_of(each: Frontend) -> str:
        lacks = "has a request there" if each.applied >= leaving.revision else "has not applied the change"
        return f"{each} ({'is silent' if each.silent else lacks})"

    awaited, lost = holding_on(present), holding_on(vanished)
    return Sending(
        _some([each for id, each in awaited.items() if id not in cleared], lack_of),
        _some([each for id, each in lost.items() if id not in cleared], "{} vanished before it let go".format),
        is_known=bool(awaited.keys() - cleared),
    )


def judge_drain(worker: str, sending: Sending, readings: Collection[Reading]) -> Draining:
    """Idle once every frontend has let go, and each engine shows no request on a reading that is newer than that."""
    counts = [each.requests for each in readings if each.requests is not None and not each.unknown]
    in_flight = sum(counts) if len(counts) == len(readings) and (any(counts) or all(map(_is_idle, readings))) else None
    if sending.awaited:
        return Draining(worker, "busy", in_flight or None, sending.awaited)
    if not all(each.unknown or _is_idle(each) for each in readings):
        return Draining(worker, "busy", in_flight, ("its engine",), frontends_let_go=not sending.unknown)
    if causes := [*sending.unknown, *dict.fromkeys(each.unknown for each in readings if each.unknown)]:
        shown = [] if sending.unknown else ["every frontend that rollbook knows has let go"]
        return Draining(worker, "unknown", in_flight, note="; ".join(causes + shown), frontends_let_go=bool(shown))
    return Draining(worker, "idle", 0, frontends_let_go=True)


def _is_idle(reading: Reading) -> bool:
    return reading.is_fresh and reading.requests == 0


def _some(frontends: list[Frontend], describe: Callable[[Frontend], str]) -> tuple[str, ...]:
    more = len(frontends) - _MOST_NAMED
    return (*map(describe, frontends[:_MOST_NAMED]), *([f"{more} more frontends"] if more > 0 else []))
