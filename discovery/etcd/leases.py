"""Keeps all of a connection's leases alive over one stream."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import anyio

from .._support.latest import Condition
from .._support.telemetry import log, meter
from . import etcd_pb2 as pb
from .connection import Etcd
from .link import Link

_RENEWALS_PER_TTL = 3
_BATCH = 200
# Leases that fall due this close together share a wake-up.
_SLACK = 0.05

_lateness = meter.create_histogram(
    "rollbook.lease.renewal_lateness",
    "s",
    "Time from a renewal falling due to etcd confirming it",
    explicit_bucket_boundaries_advisory=[0.01, 0.05, 0.25, 1, 2.5, 5, 10],
)


@dataclass(slots=True)
class Lease:
    id: int
    ttl: int
    due: float
    lost: Callable[["Lease"], None]


class LeaseRenewer:
    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd
        self._leases: dict[int, Lease] = {}
        self._schedule: list[tuple[float, int]] = []  # A heap of due times and lease ids.
        self._planned = Condition()

    async def grant(self, link: Link, ttl: int, lost: Callable[[Lease], None]) -> Lease:
        """A new lease, renewed until it is dropped. etcd may raise the TTL."""
        asked = anyio.current_time()
        granted = await link.grant(ttl)
        lease = self._leases[granted.id] = Lease(granted.id, granted.ttl, 0, lost)
        self._plan(lease, asked)
        self._planned.notify()
        return lease

    def drop(self, lease: Lease) -> None:
        self._leases.pop(lease.id, None)

    async def run(self) -> None:
        await self._etcd.sustain(self._renew, lambda _: None)

    def _plan(self, lease: Lease, asked: float) -> None:
        # Counted from the request, since etcd's clock starts before its reply arrives.
        lease.due = asked + lease.ttl / _RENEWALS_PER_TTL
        heapq.heappush(self._schedule, (lease.due, lease.id))

    async def _renew(self, link: Link) -> None:
        self._schedule = sorted((lease.due, lease.id) for lease in self._leases.values())
        with link.stream("Lease/LeaseKeepAlive", pb.LeaseReply) as stream:
            while True:
                batch = await self._due()
                asked = anyio.current_time()
                with link.deadline(min(link.timing.ping_timeout, max(1, min(lease.ttl for lease in batch) / 4))):
                    for lease in batch:
                        await stream.send(pb.LeaseId(id=lease.id))
                    for lease in batch:
                        self._answered(lease, await stream.receive(), asked)

    def _answered(self, lease: Lease, reply: pb.LeaseReply, asked: float) -> None:
        if reply.ttl > 0:
            _lateness.record(max(0, anyio.current_time() - lease.due))
            self._plan(lease, asked)
        elif self._leases.pop(lease.id, None):
            lease.lost(lease)

    def _is_due_before(self, when: float) -> bool:
        return bool(self._schedule) and self._schedule[0][0] < when

    async def _due(self) -> list[Lease]:
        schedule = self._schedule
        batch: list[Lease] = []
        while True:
            horizon = anyio.current_time() + _SLACK
            while schedule and schedule[0][0] <= horizon and len(batch) < _BATCH:
                if lease := self._leases.get(heapq.heappop(schedule)[1]):
                    batch.append(lease)
            if batch:
                return batch
            wake = schedule[0][0] if schedule else math.inf
            with anyio.CancelScope(deadline=wake):
                await self._planned.until(partial(self._is_due_before, wake))
            if (overslept := anyio.current_time() - wake) > 1:
                log.warning(
                    "lease renewal is %.1f s late: the event loop was blocked or the process paused",
                    overslept,
                )
