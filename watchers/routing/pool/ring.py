"""Multi-probe consistent hashing, so that every process maps a key to the same worker."""

import hashlib
import struct
from array import array
from bisect import bisect_left, insort
from collections.abc import Mapping
from typing import Generic, TypeVar

T = TypeVar("T")

Probes = tuple[int, ...]
"""A key's hash, as four points of the ring."""

_unpack_points = struct.Struct("8q").unpack
_unpack_probes = struct.Struct("4q").unpack


def probes_of(key: str | bytes) -> Probes:
    data = key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key
    return _unpack_probes(hashlib.blake2s(data).digest())


class Ring(Generic[T]):
    """Each name has eight points, and a key belongs to the point that is nearest before any of its probes.

    The points lie in arcs by their top bits, about one arc for each name, so that no step looks at many.
    """

    def __init__(self, owners: Mapping[str, T]) -> None:
        self.made_for = len(owners)
        bits = max(1, len(owners).bit_length() - 1)
        self._shift = 64 - bits
        self._arcs = [array("q") for _ in range(1 << bits)]  # Points are signed, and a negative index wraps around.
        self._owners = {point: owner for name, owner in owners.items() for point in _points(name)}
        for point in sorted(self._owners):
            self._arcs[point >> self._shift].append(point)

    def add(self, name: str, owner: T) -> None:
        for point in _points(name):
            self._owners[point] = owner
            insort(self._arcs[point >> self._shift], point)

    def remove(self, name: str) -> None:
        for point in _points(name):
            del self._owners[point]
            self._arcs[point >> self._shift].remove(point)

    def owner(self, probes: Probes) -> T:
        arcs, shift = self._arcs, self._shift
        nearest, shortest = 0, 2**70
        for probe in probes:
            arc = arcs[number := probe >> shift]
            place = bisect_left(arc, probe)
            while not place:
                place = len(arc := arcs[number := (number - 1) % len(arcs)])
            if (distance := probe - (point := arc[place - 1])) <= 0:
                distance += 2**64
            if distance < shortest:
                nearest, shortest = point, distance
        return self._owners[nearest]


def _points(name: str) -> tuple[int, ...]:
    return _unpack_points(hashlib.blake2b(name.encode()).digest())
