"""Choosing among workers that are due the same, in time that doesn't grow with their number."""

import random
from typing import Generic, Protocol, TypeVar

from ...fleet.entries import Worker
from .ring import Probes, Ring, probes_of

# `least` compares every worker of a small tier, and of a larger one a few, taken in turn.
SMALL_TIER, WINDOW = 16, 6


class Candidate(Protocol):
    worker: Worker
    load: float
    is_full: bool


C = TypeVar("C", bound=Candidate)


class Tier(Generic[C]):
    """Candidates of one split, with the same weight, that a selector prefers equally."""

    def __init__(self, weight: float, cost: float) -> None:
        self.weight, self.cost = weight, cost
        self.pull = weight / cost
        self.seed = probes_of(f"{weight:g} {cost:g}")[0] * 2.0**-63
        self.members: list[C] = []
        self._cursor = 0
        self._places: dict[C, int] = {}
        self._ring: Ring[C] | None = None  # Made for the first key, and again when it no longer fits the size.

    def add(self, member: C) -> None:
        self._places[member] = len(self.members)
        self.members.append(member)
        if self._ring and len(self.members) > 4 * self._ring.made_for:
            self._ring = None
        if self._ring:
            self._ring.add(member.worker.name, member)

    def remove(self, member: C) -> None:
        place, last = self._places.pop(member), self.members.pop()
        if last is not member:
            self.members[place], self._places[last] = last, place
        if self._ring and 2 * len(self.members) < self._ring.made_for:
            self._ring = None
        if self._ring:
            self._ring.remove(member.worker.name)

    def next(self) -> C:
        self._cursor = (self._cursor + 1) % len(self.members)
        return self.members[self._cursor]

    def any(self) -> C:
        return self.members[int(random.random() * len(self.members))]

    def least(self) -> C:
        members = self.members
        self._cursor = first = (self._cursor + 1) % (count := len(members))
        best = members[first]
        if lowest := best.load:
            end = first + (count if count <= SMALL_TIER else WINDOW)
            for each in members[first:end] if end <= count else members[first:] + members[: end - count]:
                if each.load < lowest:
                    best, lowest = each, each.load
            self._cursor = self._places[best] if count <= SMALL_TIER else end - 1
        return best

    def owner(self, probes: Probes) -> C:
        if self._ring is None:
            self._ring = Ring({each.worker.name: each for each in self.members})
        return self._ring.owner(probes)
