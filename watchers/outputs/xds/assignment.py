"""The endpoints of one name that requests ask for, with their shares."""

from collections import defaultdict
from typing import NamedTuple

from ...fleet.shares import Part, divide
from . import xds_pb2 as pb
from .endpoints import Endpoint
from .resources import ENDPOINTS, resource

_WHOLE = 1_000_000_000  # The weights must add up to less than 2^32.


class Placement(NamedTuple):
    """A worker's place under one name."""

    endpoint: Endpoint
    part: Part
    weight: float


class Assignment:
    """Workers that are due the same share form a locality, and only localities have weights.

    gRPC honours no other weight, and a worker's bytes then stay the same however the others change.
    gRPC also refuses an address that is listed twice, so a worker whose address is taken waits for it.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        self._localities = defaultdict[tuple[Part, float], dict[str, bytes]](dict)
        self._placed: dict[str, Placement] = {}
        self._waiting: dict[str, Placement] = {}
        self._taken: set[tuple[str, int]] = set()

    def __bool__(self) -> bool:
        return bool(self._placed)

    def put(self, worker: str, placement: Placement | None) -> bool:
        """None removes the worker. Tells whether that was news."""
        if placement == (self._placed.get(worker) or self._waiting.get(worker)):
            return False
        self._waiting.pop(worker, None)
        if old := self._placed.pop(worker, None):
            self._taken.difference_update(old.endpoint.sockets)
            del self._localities[old.part, old.weight][worker]
            if not self._localities[old.part, old.weight]:
                del self._localities[old.part, old.weight]
        if placement:
            self._place(worker, placement)
        for name in list(self._waiting) if old else ():
            self._place(name, self._waiting.pop(name))
        return True

    def _place(self, worker: str, placement: Placement) -> None:
        if self._taken.isdisjoint(placement.endpoint.sockets):
            self._taken.update(placement.endpoint.sockets)
            self._placed[worker] = placement
            self._localities[placement.part, placement.weight][worker] = placement.endpoint.encoded
        else:
            self._waiting[worker] = placement

    def encode(self) -> bytes:
        totals = defaultdict[Part, float](float)
        for (part, weight), members in self._localities.items():
            totals[part] += weight * len(members)
        due, localities = divide(totals), []
        for (part, weight), members in self._localities.items():
            if share := due[part] * weight * len(members) / totals[part]:
                head = pb.LocalityLbEndpoints(
                    locality={"sub_zone": repr((*part.duty, part.split, weight))},
                    load_balancing_weight={"value": max(1, round(share * _WHOLE))},
                )
                localities.append(head.SerializeToString() + b"".join(members.values()))
        return resource(ENDPOINTS, pb.ClusterLoadAssignment(cluster_name=self._key, endpoints=localities))
