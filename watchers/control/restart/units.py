"""Which workers restart together, and when they count as back. It does no I/O."""

from collections.abc import Collection, Mapping

from ...fleet.entries import (
    Verdict,
    Worker,
    as_worker,
    duty,
    group_name_of,
    has_departed,
    incarnation_of,
    last_words_of,
)
from ...fleet.snapshot import Snapshot
from .stamps import Stamps, duty_digest


def units_of(snapshot: Snapshot, chosen: Collection[Verdict]) -> list[list[Verdict]]:
    """A group is one, and so are the models of one engine. Those that take no traffic now come first."""
    names = {each.name for each in chosen}
    together: dict[str, list[Verdict]] = {}
    for verdict in snapshot.verdicts():
        if verdict.lifecycle or as_worker(verdict) or verdict.name in names:
            together.setdefault(_unit_key(verdict), []).append(verdict)
    keys = together.keys() & set(map(_unit_key, chosen))
    units = [sorted(together[key], key=lambda each: each.name) for key in keys]
    return sorted(units, key=lambda unit: (any(each.name in snapshot.workers for each in unit), unit[0].name))


def _unit_key(verdict: Verdict) -> str:
    return group_name_of(verdict) or (verdict.lifecycle and verdict.url) or verdict.name


def label_of(unit: list[Verdict]) -> str:
    return group_name_of(unit[0]) or unit[0].name


def has_left(verdict: Verdict | None) -> bool:
    return verdict is None or has_departed(verdict)


class Returns:
    """A worker is back as a new incarnation that is ready, or as a new worker with its duty, such as a new pod."""

    def __init__(self, before: Snapshot, stamps: Stamps) -> None:
        self._stamps = stamps
        self._known = {each.name for each in before.verdicts() if each.mark or not has_left(each)}
        self._successors: dict[str, str] = {}

    def lack(self, snapshot: Snapshot, unit: list[Verdict], outgoing: Mapping[str, str]) -> str:
        """Why the unit is not back; empty if it is. `outgoing` has the incarnations that must end."""
        for before in unit:
            name, now = before.name, snapshot.get(before.name)
            if now is None or has_left(now) or now.unconfirmed:
                if not self.successor(snapshot, before) and (as_worker(before) or len(unit) == 1):
                    words = last_words_of(now) if now else None
                    return f"{name} is not registered" + (f": {words}" if words else "")
            elif outgoing.get(name) == incarnation_of(now):
                return f"{name} has not restarted"
            elif now.lifecycle and now.lifecycle.state not in self._states_to_end_in(before, name in outgoing):
                return f"{name} is {now.lifecycle.state}{now.lifecycle.reason and ': '}{now.lifecycle.reason}"
        return ""

    def _states_to_end_in(self, before: Verdict, restarts: bool) -> tuple[str, ...]:
        """A command that leaves the engine running doesn't end a pause that someone else began."""
        was_paused = before.lifecycle and before.lifecycle.state == "paused" and not self._stamps.is_begun(before)
        return ("ready", "paused") if was_paused and not restarts else ("ready",)

    def successor(self, snapshot: Snapshot, before: Verdict) -> str:
        if before.name not in self._successors:
            for name, new in snapshot.workers.items():
                if self._may_succeed(new, before) and name not in self._successors.values():
                    self._successors[before.name] = name
                    break
        return self._successors.get(before.name, "")

    def _may_succeed(self, new: Worker, before: Verdict) -> bool:
        if old := as_worker(before):
            return new.name not in self._known and duty(new) == duty(old)
        # It left during an earlier run, so its successor may be older than this one.
        stamp, started = self._stamps.read(before), new.lifecycle.claimed / 1e6 if new.lifecycle else 0
        return bool(stamp and stamp.when < started and stamp.duty == duty_digest(new) and not self._stamps.read(new))
