"""Choosing among ready clients, in time that doesn't grow with their number."""

import hashlib
import random
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from typing import Generic, Literal, Protocol, TypeVar

from ...fleet.entries import Worker
from ...fleet.selector import Selector

Strategy = Literal["least_in_flight", "round_robin", "random"]

# `least_in_flight` compares every worker of a small pool, and of a larger one a few, taken in turn.
SMALL_POOL, WINDOW = 16, 6

_points = struct.Struct("8q").unpack
_probes = struct.Struct("4q").unpack


class Candidate(Protocol):
    worker: Worker
    load: float


C = TypeVar("C", bound=Candidate)


class _Tier(Generic[C]):
    """The candidates that a selector prefers equally."""

    def __init__(self, cost: float) -> None:
        self.cost = cost
        self.members: list[C] = []
        self.cursor = 0
        self.credit = 0.0
        self._places: dict[C, int] = {}

    def add(self, member: C) -> None:
        self._places[member] = len(self.members)
        self.members.append(member)

    def remove(self, member: C) -> None:
        place, last = self._places.pop(member), self.members.pop()
        if last is not member:
            self.members[place], self._places[last] = last, place

    def next(self) -> C:
        self.cursor = (self.cursor + 1) % len(self.members)
        return self.members[self.cursor]

    def least(self) -> C:
        members, count = self.members, len(self.members)
        best = self.next()
        if best.load:
            compared = count if count <= SMALL_POOL else WINDOW
            for place in range(self.cursor + 1 - count, self.cursor + compared - count):
                if members[place].load < best.load:
                    best = members[place]
            self.cursor = self._places[best] if count <= SMALL_POOL else self.cursor + WINDOW - 1
        return best


class Balancer(Generic[C]):
    """The candidates that one selector matches. A pick, an arrival and a departure each cost the same at any size."""

    def __init__(self, where: Selector, members: Iterable[C]) -> None:
        self.where = where
        self._tiers: dict[float, _Tier[C]] = {}
        self._tier_of: dict[C, _Tier[C]] = {}
        self._ring: array[int] | None = None  # Made for the first sticky pick.
        self._owners: dict[int, C] = {}
        for member in members:
            self.add(member)

    def __bool__(self) -> bool:
        return bool(self._tiers)

    def add(self, member: C) -> None:
        cost = self.where.cost(member.worker)
        tier = self._tiers.get(cost) or self._tiers.setdefault(cost, _Tier(cost))
        tier.add(member)
        self._tier_of[member] = tier
        if self._ring is not None:
            for point in _ring_points(member.worker.name):
                self._owners[point] = member
                if self._ring[(place := bisect_left(self._ring, point)) : place + 1].tolist() != [point]:
                    self._ring.insert(place, point)

    def discard(self, member: C) -> None:
        if (tier := self._tier_of.pop(member, None)) is None:
            return
        tier.remove(member)
        if not tier.members:
            del self._tiers[tier.cost]
        if self._ring is not None:
            for point in _ring_points(member.worker.name):
                del self._owners[point]  # The ring drops it when a pick meets it.
            if len(self._ring) > 2 * len(self._owners):
                self._ring, self._owners = None, {}

    def update(self, member: C) -> None:
        """The member's worker changed. If it stays as it stood, it keeps its turn."""
        tier, matches = self._tier_of.get(member), self.where.matches(member.worker)
        if not (tier and matches and tier.cost == self.where.cost(member.worker)):
            self.discard(member)
            if matches:
                self.add(member)

    def pick(self, strategy: Strategy) -> C:
        tiers = self._tiers.values()
        if len(tiers) == 1:
            (tier,) = tiers
        elif strategy == "least_in_flight":
            return min(((tier.least(), tier.cost) for tier in tiers), key=lambda pair: (pair[0].load + 1) * pair[1])[0]
        elif strategy == "random":
            (tier,) = random.choices(list(tiers), [len(tier.members) / tier.cost for tier in tiers])
        else:
            tier = self._weighted_turn()
        if strategy == "least_in_flight":
            return tier.least()
        return tier.next() if strategy == "round_robin" else random.choice(tier.members)

    def sticky(self, key: str | bytes) -> C:
        """Multi-probe consistent hashing, so every process maps a key to the same worker."""
        if self._ring is None:
            self._owners = {point: each for each in self._tier_of for point in _ring_points(each.worker.name)}
            self._ring = array("q", sorted(self._owners))
        ring, owners, weighted = self._ring, self._owners, len(self._tiers) > 1
        data = key.encode(errors="surrogatepass") if isinstance(key, str) else key
        nearest, shortest = 0, 2.0**70
        for probe in _probes(hashlib.blake2s(data).digest()):
            while (point := ring[place := bisect_left(ring, probe) - 1]) not in owners:
                del ring[place]
            distance: float = probe - point if probe > point else probe - point + 2**64
            if weighted:
                distance *= self._tier_of[self._owners[point]].cost
            if distance < shortest:
                nearest, shortest = point, distance
        return self._owners[nearest]

    def _weighted_turn(self) -> _Tier[C]:
        total = 0.0
        for tier in self._tiers.values():
            tier.credit += (share := len(tier.members) / tier.cost)
            total += share
        tier = max(self._tiers.values(), key=lambda tier: tier.credit)
        tier.credit -= total
        return tier


def _ring_points(name: str) -> tuple[int, ...]:
    return _points(hashlib.blake2b(name.encode()).digest())
