"""Edits of a mark, as pure functions.

`cordoned` is the truth, and holds only explain it. So a mark that is cordoned with no holds, as release 0.1.0 writes
it, has one; and one that is not cordoned has none, whatever it lists.
"""

import math
from collections.abc import Container, Mapping

import msgspec
from msgspec.structs import replace

from .frozen import NOTHING
from .records import FORMAT, Hold, Mark

WORKER_HOLD, SCOPE_HOLD = "worker", "scope"
"""The default holds: of a cordon that names one worker, and of one by scope or selector."""

UNMARKED = Mark(format=FORMAT)

_LONGEST_HISTORY = 1000


def holds_of(mark: Mark | None) -> Mapping[str, Hold]:
    if mark is None or not mark.cordoned:
        return NOTHING
    return mark.holds or {WORKER_HOLD: Hold(since=mark.since, reason=mark.reason)}


def with_holds(mark: Mark, holds: Mapping[str, Hold]) -> Mark:
    if holds == holds_of(mark):
        return mark
    if not holds:
        return replace(mark, cordoned=False, reason="", since=0, holds=NOTHING, drain_since=0, recount=0, restart="")
    oldest_first = sorted(holds.values(), key=lambda hold: hold.since)
    reason = _joined(*(hold.reason for hold in oldest_first))
    return replace(mark, cordoned=True, reason=reason, since=oldest_first[0].since, holds=dict(holds))


def with_hold(mark: Mark, name: str, hold: Hold) -> Mark:
    """Placing a hold again adds to its reason, and never makes it end sooner."""
    holds = holds_of(mark)
    if old := holds.get(name):
        until = old.until and hold.until and max(old.until, hold.until)
        reason = _joined(old.reason, hold.reason)
        if reason != old.reason and len(old.reason) > _LONGEST_HISTORY:  # Or a script would fill the mark in time.
            reason = _joined(old.reason[:_LONGEST_HISTORY] + "…", hold.reason)
        hold = replace(old, reason=reason, until=until, lease=hold.lease)
    return with_holds(mark, {**holds, name: hold})


def without_holds(mark: Mark, names: Container[str]) -> Mark:
    """Whoever edited the mark before is not who did this."""
    lifted = with_holds(mark, {name: hold for name, hold in holds_of(mark).items() if name not in names})
    return mark if lifted is mark else replace(lifted, edited_by="")


def without_expired(mark: Mark, now: float) -> Mark:
    return without_holds(mark, [name for name, hold in holds_of(mark).items() if 0 < hold.until <= now])


def next_expiry(mark: Mark | None) -> float:
    return min((hold.until for hold in holds_of(mark).values() if hold.until), default=math.inf)


def upkeep_due(mark: Mark | None) -> float:
    """When the mark of a worker that is there next needs writing, with no operator involved."""
    return 0 if mark and (mark.absorbed or mark.gone_since) else next_expiry(mark)


def intent(mark: Mark | None) -> Mark:
    """What operators have asked for, without the bookkeeping."""
    mark = mark or UNMARKED
    return replace(mark, own_taints=frozenset(), edited_by="", instance="", lease="", gone_since=0, absorbed="")


def is_blank(mark: Mark | None) -> bool:
    return intent(mark) == UNMARKED


def merged(mark: Mark | None, other: Mark) -> Mark:
    """All that either asks for. Where they differ, `mark` wins."""
    mark = mark or UNMARKED
    both = msgspec.convert(msgspec.to_builtins(other) | msgspec.to_builtins(mark), Mark)
    both = replace(both, taints=mark.taints | other.taints)
    return with_holds(both, {**holds_of(other), **holds_of(mark)})


def _joined(*reasons: str) -> str:
    return "; ".join(dict.fromkeys(part for reason in reasons for part in reason.split("; ") if part))
