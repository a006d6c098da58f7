"""Choosing among the workers that one selector matches."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Generic, NamedTuple

from ...fleet.selector import Selector
from ...fleet.shares import Part, divide, part_of
from ...fleet.snapshot import Snapshot
from .mix import Mix
from .request import Request
from .ring import Probes, probes_of
from .tier import C
from .wheel import Spinner, Wheel

# The workers that a key spills to in a fixed order, before it takes the least loaded.
_SPILLS = 8


class _Place(NamedTuple):
    part: Part
    weight: float
    cost: float


class Balancer(Generic[C]):
    """A lot decides a request's split, whatever the load. The strategy then chooses among that split's workers.

    A pick, an arrival and a departure cost the same at any size. Only a pick whose first choice is full, or is
    refused by the request, looks at all of a split.
    """

    def __init__(self, where: Selector, members: Iterable[C], snapshot: Snapshot) -> None:
        self.where = where
        self._places: dict[C, _Place] = {}
        self._mixes = defaultdict[Part, Mix[C]](Mix)
        self._wheel: Wheel[Mix[C]] | None = None  # None after a change.
        self._spinner = Spinner()
        for member in members:
            self.update(member, snapshot)

    def __bool__(self) -> bool:
        return bool(self._places)

    def __iter__(self) -> Iterator[C]:
        """Those that are due any traffic."""
        for mix in (self._wheel or self._plan()).choices if self else ():
            yield from mix

    def update(self, member: C, snapshot: Snapshot) -> None:
        """The member is new, or its worker changed. If it stays as it stood, it keeps its turn."""
        worker = member.worker
        if not self.where.matches(worker):
            self.discard(member)
            return
        place = _Place(part_of(worker, snapshot, self.where.model), worker.weight, self.where.cost(worker))
        if place != self._places.get(member):
            self.discard(member)
            self._places[member], self._wheel = place, None
            self._mixes[place.part].add(member, place.weight, place.cost)

    def discard(self, member: C) -> None:
        if place := self._places.pop(member, None):
            self._wheel = None
            self._mixes[place.part].remove(member, place.weight, place.cost)
            if not self._mixes[place.part]:
                del self._mixes[place.part]

    def pick(self, request: Request) -> C | None:
        """None if the request accepts no worker, or if `request.needs_room_in` is full."""
        wheel = self._wheel or self._plan()
        mix, key = wheel.only, request.affinity if request.key is None else request.key
        if key is None:
            strategy = request.strategy
            if mix is None:
                if request.lot is None:
                    request.lot = random.random() if strategy == "random" else self._spinner.spin()
                mix = wheel.at(request.lot)
            if strategy == "least_in_flight":
                member = (mix.only or mix).least()
            else:
                member = (mix.only or mix).next() if strategy == "round_robin" else (mix.only or mix).any()
        else:
            probes = probes_of(key)
            if mix is None:
                mix = wheel.at((probes[0] & 0xFFFF_FFFF) * 2.0**-32)  # The ring goes by the high bits.
            member = (tier := mix.only or mix.tier_for(probes)).owner(probes)
            if request.key is None:
                if not mix.is_crowded(member, tier) and _suits(member, request):
                    return member
                member = self._spill(mix, probes, request)
            elif request.accepts is None or request.accepts(member.worker):
                request.needs_room_in = member
                return None if member.is_full else member
        if not (member.is_full or request.tried or request.accepts):  # The usual case, without a further call.
            return member
        return member if _suits(member, request) else self._search(mix, request)

    def _spill(self, mix: Mix[C], probes: Probes, request: Request) -> C:
        for _ in range(_SPILLS):
            probes = probes_of(probes[0].to_bytes(8, signed=True))
            member = (tier := mix.only or mix.tier_for(probes)).owner(probes)
            if _suits(member, request) and not mix.is_crowded(member, tier):
                return member
        return mix.least()

    def _search(self, mix: Mix[C], request: Request) -> C | None:
        """A request waits for room in its split, and leaves it only if it can use nobody there."""
        accepts, key = request.accepts, request.key
        choices: list[Iterable[C]] = [mix, self, self._places]  # The last has the splits of 0% too.
        for tried, members in product((request.tried, frozenset[str]()), choices):
            if usable := [
                each for each in members if each.worker.name not in tried and (not accepts or accepts(each.worker))
            ]:
                if key is not None:
                    usable = [max(usable, key=lambda each: probes_of(f"{each.worker.name} {key!r}"))]
                request.needs_room_in = mix if key is None else usable[0]
                return min((each for each in usable if not each.is_full), key=self._load_by_pull, default=None)
        request.needs_room_in = None
        return None

    def _load_by_pull(self, member: C) -> float:
        place = self._places[member]
        return (member.load + random.random()) * place.cost / place.weight

    def _plan(self) -> Wheel[Mix[C]]:
        for mix in self._mixes.values():
            mix.plan()
        due = divide({part: mix.weight for part, mix in self._mixes.items()})
        # In the same order in every process. A split that grows then keeps the keys that it has.
        parts = sorted(part for part in due if due[part])
        self._wheel = Wheel(map(self._mixes.__getitem__, parts), map(due.__getitem__, parts))
        return self._wheel


def _suits(member: C, request: Request) -> bool:
    if member.is_full or (request.tried and member.worker.name in request.tried):
        return False
    return request.accepts is None or request.accepts(member.worker)
