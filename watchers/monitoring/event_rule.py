"""Which events one change of a worker or a manifest makes. It does no I/O, and has no clock."""

from collections.abc import Iterator
from typing import Any

from rollbook.discovery.format.holds import UNMARKED, holds_of
from rollbook.discovery.format.records import Mark, is_cordoned

from ..fleet.entries import (
    Entry,
    Exclusion,
    Manifest,
    Verdict,
    address_of,
    as_worker,
    declaration,
    duty_of,
    has_departed,
    last_words_of,
    namespace_of,
    state_of,
)
from .events import Event, EventKind

_Told = tuple[EventKind, str, dict[str, Any]]


def worker_events(
    was: Verdict | None, now: Verdict | None, *, is_lost: bool, is_late: bool, unmarked_by: str = ""
) -> list[Event]:
    """`is_late` says that the change is known only from a new list."""
    told = [*_comings_and_goings(was, now, is_lost, is_late), *_marks(was, now, unmarked_by)]
    return [Event(kind=kind, message=message, **subject(was, now), **more) for kind, message, more in told]


def subject(was: Verdict | None, now: Verdict | None) -> dict[str, Any]:
    """The fields that say whom an event is about. What the worker no longer tells is taken from before."""
    known = [each for each in (now, was) if each]
    name = known[0].name
    namespace, model, role = next(filter(None, map(duty_of, known)), None) or (namespace_of(name), "", "")
    url = next(filter(None, map(address_of, known)), "")
    state = state_of(now) if now else ""
    return {"worker": name, "url": url, "namespace": namespace, "model": model, "role": role, "state": state}


def manifest_event(was: Manifest | None, now: Entry | None) -> Event | None:
    """One that turns invalid is told of as a bad record, and one that etcd has lost by an alarm."""
    if isinstance(now, Manifest) and not now.unconfirmed:
        return Event(kind="manifest", message=f"declared: {declaration(now)}", namespace=now.namespace, model=now.model)
    if was and now is None:
        return Event(kind="manifest", message="no longer declared", namespace=was.namespace, model=was.model)
    return None


def _comings_and_goings(was: Verdict | None, now: Verdict | None, is_lost: bool, is_late: bool) -> Iterator[_Told]:
    before, after = (None if has_departed(each) else each for each in (was, now))
    words = now and last_words_of(now)
    if words and words != (was and last_words_of(was)):
        yield "crash", str(words), {"exit_status": words.exit_status}
        if after is None or state_of(after) == "gone":
            return
    if after is None:
        if before and not (words and state_of(before) == "gone"):
            yield *_departure(before, is_lost, is_late), {}
    elif before is None:
        yield "join", f"joined, and is {_standing(after)}", {}
    elif _has_died(before, after):
        yield "crash", f"its engine has ended undrained, with an unknown exit status: {_reason(after)}", {}
    elif state_of(before) != state_of(after):
        mark_tells = _own_state(before) == _own_state(after) and is_cordoned(before.mark) != is_cordoned(after.mark)
        if not mark_tells:
            yield "state", f"was {state_of(before)}, and is {_standing(after)}", {}
    elif before.lifecycle and after.lifecycle and before.lifecycle.incarnation != after.lifecycle.incarnation:
        yield "state", f"has restarted, and is {_standing(after)}", {}
    elif before.unconfirmed != after.unconfirmed:
        yield "state", "etcd has lost it, and it is given time to return" if after.unconfirmed else "is back", {}


def _departure(was: Verdict, is_lost: bool, is_late: bool) -> tuple[EventKind, str]:
    is_out = isinstance(was, Exclusion)
    if is_lost:
        return "lost", "its lease ended, and it never signed off" + f"; it was {_standing(was)}" * is_out
    if is_late or was.unconfirmed:
        return "left", "left during a gap, in order or not"
    # The order of the deletes shows whether it signed off, but only if it had an instance or a card.
    has_shown = was.lifecycle and was.lifecycle.signs_off_cards_first and as_worker(was)
    has_ended_well = _own_state(was) == "gone" and _is_launched(was) and not last_words_of(was)
    if has_shown or has_ended_well or state_of(was) in ("ready", "waiting", "draining"):
        return "stop", "stopped in order"
    return "left", f"left while it was {_standing(was)}"


def _has_died(was: Verdict, now: Verdict) -> bool:
    """Of a worker that has no last words to give, as under release 0.1.0."""
    was_serving = _own_state(was) in ("ready", "paused", "unhealthy") and not is_cordoned(was.mark)
    is_dead = now.lifecycle is not None and now.lifecycle.state == "gone" and not now.lifecycle.finishing
    return was_serving and is_dead and not _is_launched(now)


def _marks(was: Verdict | None, now: Verdict | None, unmarked_by: str) -> Iterator[_Told]:
    old, new = (was and was.mark) or UNMARKED, (now and now.mark) or UNMARKED
    if old != new:
        signed = {"by": new.edited_by if now and now.mark else unmarked_by}
        yield from _holds(old, new, signed)
        if old.taints != new.taints:
            edits = [f"+{each}" for each in new.taints - old.taints] + [f"-{each}" for each in old.taints - new.taints]
            yield "taint", f"the operator's taints changed: {' '.join(sorted(edits))}", signed
        if old.weight != new.weight:
            what = f"its weight was set to {new.weight:g}" if new.weight else "it has its own weight again"
            yield "weight", what, signed
        if new.cordoned and new.drain_since > old.drain_since:
            yield "drain", "a drain has begun", {"by": max(holds_of(new).values(), key=lambda each: each.since).by}
        if new.cordoned and old.drain_since and not new.drain_since:
            yield "drain", "the drain was given up with no proof, and it stays cordoned", {}
        if new.recount > old.recount:
            yield "drain", "the drain waits for no frontend any more", {}
        if new.restart and new.restart != old.restart:
            yield "drain", "its sidecar is asked to restart the engine", {}
    if _is_drained(now) and not _is_drained(was):
        yield "drain", "its engine has no request left", {}


def _holds(old: Mark, new: Mark, signed: dict[str, str]) -> Iterator[_Told]:
    before, after = holds_of(old), holds_of(new)
    for name, hold in after.items():
        if name not in before or before[name].reason != hold.reason:
            yield "cordon", f"cordoned by the hold {name}: {hold.reason or 'no reason given'}", {"by": hold.by}
    for name in sorted(before.keys() - after.keys()):
        whose = f" of {before[name].by}" if before[name].by else ""
        what = "was lifted" if signed["by"] else "has ended"
        yield "uncordon", f"the hold {name}{whose} {what}" + ", and others remain" * bool(after), signed


def _is_drained(verdict: Verdict | None) -> bool:
    if not (verdict and verdict.mark and verdict.mark.recount and verdict.lifecycle):
        return False
    return verdict.lifecycle.in_flight == 0 and verdict.lifecycle.counted_for == verdict.mark.recount


def _is_launched(verdict: Verdict) -> bool:
    return verdict.lifecycle is not None and verdict.lifecycle.restartable


def _own_state(verdict: Verdict) -> str:
    return verdict.lifecycle.state if verdict.lifecycle else ""


def _reason(verdict: Verdict) -> str:
    return verdict.reason if isinstance(verdict, Exclusion) else ""


def _standing(verdict: Verdict) -> str:
    return f"{verdict.state}: {verdict.reason}" if isinstance(verdict, Exclusion) else "ready"
