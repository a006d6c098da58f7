"""Choosing among workers that are due the same, in time that doesn't grow with their number."""

import hashlib
import random
import struct
from array import array
from bisect import bisect_left
from typing import Generic, Protocol, TypeVar

from ...fleet.entries import Worker

# `least` compares every worker of a small tier, and of a larger one a few, taken in turn.
SMALL_TIER, WINDOW = 16, 6

_points = struct.Struct("8q").unpack

Probes = tuple[int, ...]
"""A key's hash, as four points of the ring."""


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
        self.seed = _ring_points(f"{weight:g} {cost:g}")[0] | 1
        self.members: list[C] = []
        self._cursor = 0
        self._places: dict[C, int] = {}
        self._ring: array[int] | None = None  # Made for the first key.
        self._owners: dict[int, C] = {}

    def add(self, member: C) -> None:
        self._places[member] = len(self.members)
        self.members.append(member)
        if self._ring is not None:
            for point in _ring_points(member.worker.name):
                self._owners[point] = member
                if self._ring[(place := bisect_left(self._ring, point)) : place + 1].tolist() != [point]:
                    self._ring.insert(place, point)

    def remove(self, member: C) -> None:
        place, last = self._places.pop(member), self.members.pop()
        if last is not member:
            self.members[place], self._places[last] = last, place
        if self._ring is not None:
            for point in _ring_points(member.worker.name):
                del self._owners[point]  # The ring drops it when a pick meets it.
            if len(self._ring) > 2 * len(self._owners):
                self._ring, self._owners = None, {}

    def next(self) -> C:
        self._cursor = (self._cursor + 1) % len(self.members)
        return self.members[self._cursor]

    def any(self) -> C:
        return self.members[int(random.random() * len(self.members))]

    def least(self) -> C:
        members, count = self.members, len(self.members)
        best = self.next()
        if best.load:
            compared = count if count <= SMALL_TIER else WINDOW
            for place in range(self._cursor + 1 - count, self._cursor + compared - count):
                if members[place].load < best.load:
                    best = members[place]
            self._cursor = self._places[best] if count <= SMALL_TIER else self._cursor + WINDOW - 1
        return best

    def owner(self, probes: Probes) -> C:
        """Multi-probe consistent hashing, so every process maps a key to the same worker."""
        if self._ring is None:
            self._owners = {point: each for each in self.members for point in _ring_points(each.worker.name)}
            self._ring = array("q", sorted(self._owners))
        ring, owners = self._ring, self._owners
        nearest, shortest = 0, 2**70
        for probe in probes:
            while (point := ring[place := bisect_left(ring, probe) - 1]) not in owners:
                del ring[place]
            if (distance := probe - point if probe > point else probe - point + 2**64) < shortest:
                nearest, shortest = point, distance
        return owners[nearest]


def _ring_points(name: str) -> tuple[int, ...]:
    return _points(hashlib.blake2b(name.encode()).digest())
