"""Choosing within one split, among workers of different weights and preferences."""

import random
from collections import defaultdict
from collections.abc import Iterator
from math import inf, log2
from typing import Generic

from .ring import Probes
from .tier import SMALL_TIER, C, Tier
from .wheel import Spinner, Wheel

# A worker is crowded when it holds more than this many times its share of the load, and some requests more.
# With fewer of those, chance alone would crowd a light worker often enough to cost it a part of its share.
CROWDED_AT, SLACK = 1.25, 2


class Mix(Generic[C]):
    """The tiers of one split. Weights give each tier its turns, and the load chooses within the tier.

    Load alone can't honour weights: with few requests in flight, the light worker is always idle. So a tier
    loses a turn only when even its least loaded worker is crowded.
    """

    def __init__(self) -> None:
        self._tiers: dict[tuple[float, float], Tier[C]] = {}
        self._spinners = defaultdict[float | None, Spinner](Spinner)
        self._last_limit, self._limit_lasts = 0.0, 0

    def __bool__(self) -> bool:
        return bool(self._tiers)

    def __iter__(self) -> Iterator[C]:
        for tier in self._tiers.values():
            yield from tier.members

    def add(self, member: C, weight: float, cost: float) -> None:
        if (weight, cost) not in self._tiers:
            self._tiers[weight, cost] = Tier(weight, cost)
        self._tiers[weight, cost].add(member)

    def remove(self, member: C, weight: float, cost: float) -> None:
        self._tiers[weight, cost].remove(member)
        if not self._tiers[weight, cost].members:
            del self._tiers[weight, cost]

    def plan(self) -> None:
        """Call this after members have come or gone, and before the next pick."""
        tiers = list(self._tiers.values())
        self.only = tiers[0] if len(tiers) == 1 else None
        """Its one tier, if it has no other. A pick can then go straight there."""
        self._size = sum(len(tier.members) for tier in tiers)
        self.weight = sum(len(tier.members) * tier.weight for tier in tiers)
        self._pulls = [(tier, len(tier.members) * tier.pull) for tier in tiers]
        self._pull = sum(pull for _, pull in self._pulls)
        self._wheel, self._spinner = _wheel(tiers), self._spinners[None]
        self._by_cost = [
            (cost, _wheel([tier for tier in tiers if tier.cost == cost]), self._spinners[cost])
            for cost in {tier.cost for tier in tiers}
        ]
        self._limit_lasts = 0

    def next(self) -> C:
        return self._wheel.at(self._spinner.spin()).next()

    def any(self) -> C:
        return self._wheel.at(random.random()).any()

    def least(self) -> C:
        """A preference multiplies the load, as in Dynamo."""
        lowest, limit, base = inf, None, self._size / self.weight
        for cost, wheel, spinner in self._by_cost:
            if len(tiers := wheel.choices) == 1:
                member = (tier := tiers[0]).least()
            elif (member := (tier := wheel.at(spinner.spin())).least()).load > SLACK:
                if limit is None:
                    limit = self._limit()
                if member.load > limit * tier.pull + SLACK:
                    member, tier = min(((each.least(), each) for each in tiers), key=_load_by_weight)
            if (score := (member.load / tier.weight + base) * cost) < lowest:
                best, lowest = member, score
        return best

    def tier_for(self, probes: Probes) -> Tier[C]:
        """Weighted rendezvous hashing, so that a change to one tier moves no key between two others."""
        key, highest = float(probes[1] & 0xFFFF_FFFF), -inf
        for tier, pull in self._pulls:
            if (score := log2(key * tier.seed % 1.0 or 1.0) / pull) > highest:
                best, highest = tier, score
        return best

    def is_crowded(self, member: C, tier: Tier[C]) -> bool:
        return member.load > SLACK and member.load > self._limit() * tier.pull + SLACK

    def _limit(self) -> float:
        """The load for each unit of pull, beyond which a worker is crowded."""
        if (lasts := self._limit_lasts - 1) < 0:  # A large mix is summed only now and then, at the same cost a pick.
            lasts, total = self._size // 2 if self._size > SMALL_TIER else 0, 0.0
            for tier, _ in self._pulls:
                for each in tier.members:
                    total += each.load
            self._last_limit = CROWDED_AT * total / self._pull
        self._limit_lasts = lasts
        return self._last_limit


def _wheel(tiers: list[Tier[C]]) -> Wheel[Tier[C]]:
    return Wheel(tiers, (len(tier.members) * tier.pull for tier in tiers))


def _load_by_weight(pair: tuple[C, Tier[C]]) -> float:
    return pair[0].load / pair[1].weight
