"""Multi-probe consistent hashing, so that every process maps a key to the same worker."""

import struct
from array import array
from collections.abc import Mapping
from hashlib import blake2b, blake2s
from typing import Generic, TypeVar

T = TypeVar("T")

Probes = tuple[int, ...]
"""A key's hash, as four points of the ring."""

_ROUND = 2**64
_ARCS_PER_POINT = 3  # At least, and fewer than twice as many.

_unpack_points = struct.Struct("8q").unpack
_unpack_probes = struct.Struct("4q").unpack


def probes_of(key: str | bytes) -> Probes:
    data = key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key
    return _unpack_probes(blake2s(data).digest())


class Ring(Generic[T]):
    """Each name has eight points, and a key belongs to the point that is nearest before any of its probes.

    The ring is cut into arcs by the top bits, several for each point. A table holds the last point up to the end of
    each arc, which for most probes is the answer. Points are signed, and a negative index wraps around as they do.
    """

    def __init__(self, owners: Mapping[str, T]) -> None:
        self.made_for = len(owners)
        self._owners = {point: owner for name, owner in owners.items() for point in _points(name)}
        bits = (_ARCS_PER_POINT * len(self._owners)).bit_length()
        self._shift = shift = 64 - bits
        self._hidden: dict[int, list[int]] = {}  # By arc: its points other than the last.
        points, half = sorted(self._owners), 1 << (bits - 1)
        table, last = array("q"), points[-1]
        for point in points:
            if passed := (arc := point >> shift) + half - len(table):
                table.extend([last] * passed)
            elif last < point:
                self._hidden.setdefault(arc, []).append(last)
            last = point
        table.extend([last] * (2 * half - len(table)))
        self._table = table[half:] + table[:half]

    def add(self, name: str, owner: T) -> None:
        for point in _points(name):
            self._owners[point] = owner
            last = self._table[arc := point >> self._shift]
            if shares_arc := last >> self._shift == arc:
                self._hidden.setdefault(arc, []).append(min(point, last))
            if not shares_arc or last < point:
                self._overwrite(arc, point)

    def remove(self, name: str) -> None:
        """Not the only name."""
        for point in _points(name):
            del self._owners[point]
            hidden = self._hidden.get(arc := point >> self._shift)
            if self._table[arc] == point:
                self._overwrite(arc, point := self._before(point))
            if hidden:
                hidden.remove(point)
                if not hidden:
                    del self._hidden[arc]

    def owner(self, probes: Probes) -> T:
        table, shift = self._table, self._shift
        nearest, shortest = 0, _ROUND
        for probe in probes:
            if (distance := probe - (point := table[probe >> shift])) <= 0:
                distance = (probe - (point := self._before(probe))) % _ROUND
            if distance < shortest:
                nearest, shortest = point, distance
        return self._owners[nearest]

    def _before(self, probe: int) -> int:
        """For a probe that is not beyond the point in its arc's entry."""
        if (arc := probe >> self._shift) in self._hidden and (earlier := [x for x in self._hidden[arc] if x < probe]):
            return max(earlier)
        return self._table[arc - 1]

    def _overwrite(self, arc: int, point: int) -> None:
        """The arc's entry, and those of the empty arcs after it."""
        table = self._table
        old = table[arc]
        while table[arc] == old:
            table[arc] = point
            arc = (arc + 1) % len(table)


def _points(name: str) -> tuple[int, ...]:
    return _unpack_points(blake2b(name.encode()).digest())
