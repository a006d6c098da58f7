"""An outage is not an empty fleet: which workers to keep, and for how long, when a new list lacks them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from rollbook.discovery.format.records import is_cordoned

from ..fleet.entries import (
    Entry,
    Exclusion,
    Group,
    Manifest,
    Verdict,
    Worker,
    as_worker,
    group_of,
    has_departed,
)
from ..fleet.snapshot import Snapshot

Continuity = Literal["same", "unknown", "new"]
"""How a list relates to the one before: from the same history of etcd, from another, or there is no telling."""

Entries = dict[str, Entry | None]

# The part of the grace that workers get once more after a further outage, in which they couldn't return.
_SECOND_CHANCE = 0.2


@dataclass(eq=False)
class _Hold:
    """A worker, or a group with all its members, that is shown as it was."""

    shown: dict[str, Entry]
    deadline: float
    ends_on_news: bool = False
    actual: Entries = field(default_factory=dict)

    def take(self, name: str, entry: Entry | None) -> Entry:
        """Note what the name really stands for now, and give what to show in its place."""
        was_back = not _is_absent(self.actual.get(name))
        if self.ends_on_news and self.actual.get(name, entry) != entry:
            self.deadline = -math.inf
        self.actual[name] = entry
        if self.ends_on_news:
            return self.shown[name]
        if isinstance(shown := self.shown[name], Group):
            if isinstance(entry, Group) and not _awaits_members(entry, shown):
                self.deadline = -math.inf
            return shown
        if _is_absent(entry) and not was_back:
            return replace(shown, unconfirmed=True)
        if len(self.shown) > 1 and isinstance(entry, Exclusion) and entry.state == "waiting":
            return replace((isinstance(shown, Worker) and as_worker(entry)) or shown, unconfirmed=True)
        self.deadline = -math.inf
        return shown


class WipeGrace:
    """Keeps serving the workers that etcd seems to have lost, as `unconfirmed`, until they return or time is up.

    It is told of each entry that a source finds, and `correct` gives the entries to publish in their place.
    A worker's deadline is set when it is first shown as unconfirmed, here or by a relay. New lists don't start
    it again, so a link that keeps breaking can't keep the dead. It does no I/O, and has only the given clock.
    """

    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self.next_deadline = math.inf
        self._seconds, self._clock = seconds, clock
        self._holds: dict[str, _Hold] = {}
        self._deadlines: dict[str, float] = {}
        self._noted: Entries = {}
        self._held_back: set[str] = set()  # During a list: those that a restore could make routable.
        self._interrupted_at = math.inf
        self._had_second_chance = False

    def begin_list(self, shown: Snapshot) -> None:
        self._held_back = {name for name, each in shown.excluded.items() if each.state in ("cordoned", "waiting")}

    def note(self, entries: Mapping[str, Entry | None]) -> None:
        for name, entry in entries.items():
            is_of_interest = name in self._deadlines or name in self._noted or name in self._held_back
            if is_of_interest or type(entry) is not Worker or entry.unconfirmed:
                self._noted[name] = entry

    def interrupt(self) -> None:
        """The source is cut off. What was noted won't be published, and a list comes next."""
        self._noted = {}
        self._interrupted_at = min(self._interrupted_at, self._clock())

    def correct(self, shown: Snapshot, listed: Continuity | None = None) -> Entries:
        """For what was noted lately. With `listed`, that is a whole list, with None for what it lacks."""
        if not (self._noted or self._holds or listed):
            return {}
        noted, self._noted, now = self._noted, {}, self._clock()
        if listed:
            self._hold_what_is_missing(shown, noted, listed, now)
        corrections: Entries = {}
        touched = set(self._holds.values()) if now >= self.next_deadline else set()
        for name, entry in noted.items():
            if hold := self._holds.get(name):
                corrections[name] = hold.take(name, entry)
                touched.add(hold)
            else:
                self._track(name, entry, now)
        for hold in touched:
            if hold.deadline <= now:
                corrections |= hold.actual
                for name in hold.shown:
                    del self._holds[name]
                    self._track(name, hold.actual.get(name), now)
        if listed or now >= self.next_deadline:
            self.next_deadline = min((hold.deadline for hold in self._holds.values()), default=math.inf)
        return corrections

    def _track(self, name: str, entry: Entry | None, now: float) -> None:
        if isinstance(entry, Verdict | Manifest) and entry.unconfirmed:
            self._deadlines.setdefault(name, now + self._seconds)
        else:
            self._deadlines.pop(name, None)

    def _hold_what_is_missing(self, shown: Snapshot, listed: Entries, history: Continuity, now: float) -> None:
        self._extend_after_an_outage(now)
        missing = [shown.workers[name] for name, entry in listed.items() if _is_absent(entry) and name in shown.workers]
        wiped = history == "new" or (history == "unknown" and 2 * len(missing) > len(shown.workers))
        units: list[dict[str, Entry]] = [{each.name: each} for each in missing if not group_of(shown.groups, each)]
        units += ({name: each} for name, each in shown.manifests.items() if listed.get(name, each) is None)
        for name in listed.keys() & shown.groups.keys():
            group, found = shown.groups[name], listed[name]
            if group.ready and (not isinstance(found, Group) or _awaits_members(found, group)):
                units.append({name: group} | {each.name: each for each in map(shown.get, group.members) if each})
        self._holds = {name: hold for name, hold in self._holds.items() if hold.ends_on_news}
        self._held_back = set()
        if history == "new":
            self._hold_undone_cordons(shown, listed, now)
        for unit in units:
            known = [self._deadlines[name] for name in unit if name in self._deadlines]
            if wiped or known:
                hold = _Hold(unit, min(known, default=now + self._seconds))
                self._holds |= dict.fromkeys(unit, hold)
                self._deadlines |= dict.fromkeys(unit, hold.deadline)

    def _hold_undone_cordons(self, shown: Snapshot, listed: Entries, now: float) -> None:
        """A restore can bring back a worker from before its cordon. It stays out until its registrar has spoken."""
        for name, entry in listed.items():
            was = None if name in self._holds else shown.excluded.get(name)
            if was and was.state == "cordoned" and was.lifecycle and isinstance(entry, Worker):
                unit: dict[str, Entry] = {name: was}
                if group := group_of(shown.groups, was):
                    unit |= {group.name: group} | {each.name: each for each in map(shown.get, group.members) if each}
                hold = _Hold(unit, now + self._seconds, ends_on_news=True)
                self._holds |= dict.fromkeys(unit, hold)
                self._deadlines |= dict.fromkeys(unit, hold.deadline)

    def _extend_after_an_outage(self, now: float) -> None:
        extra = self._seconds * _SECOND_CHANCE
        outage, self._interrupted_at = now - self._interrupted_at, math.inf
        if not self._deadlines:
            self._had_second_chance = False
        elif outage > extra and not self._had_second_chance and min(self._deadlines.values()) < now + extra:
            self._had_second_chance = True
            self._deadlines = {name: max(deadline, now + extra) for name, deadline in self._deadlines.items()}


def _is_absent(entry: Entry | None) -> bool:
    """Nothing is stored of the worker, or only a part that says nothing against it."""
    if not isinstance(entry, Exclusion):
        return entry is None
    is_bare = entry.lifecycle is None and not is_cordoned(entry.mark)
    return is_bare and (entry.state == "incomplete" or has_departed(entry))


def _awaits_members(found: Group, was: Group) -> bool:
    return "" in found.members and found.failure != "unhealthy" and (found.launch, found.size) == (was.launch, was.size)
