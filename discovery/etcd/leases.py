"""Keeps all of a connection's leases alive."""

import heapq
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import anyio

from .._support.latest import Condition
from .._support.pacer import Pacer
from .._support.tasks import background, gather
from .._support.telemetry import log, meter
from . import etcd_pb2 as pb
from .connection import Etcd
from .link import Link, Stream

_RENEWALS_PER_TTL = 3
_BATCH = 200
# A stream takes one message at a time, and on a busy host each waits milliseconds for gRPC's threads.
_LEASES_A_STREAM, _MOST_STREAMS = 50, 32
# Leases that fall due this close together share a wake-up.
_SLACK = 0.05
# `etcd grpc-proxy` renews by its own schedule, and answers when it next does: up to a period, plus this.
_PROXY_DELAY = 1.0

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


@dataclass(slots=True)
class _Batch:
    """Renewals that were sent together."""

    leases: dict[int, Lease]
    """Those that are not answered yet."""
    asked: float
    answered: anyio.Event = field(default_factory=anyio.Event)


class LeaseRenewer:
    """Renews each lease three times in its TTL, on whatever link there is, until it is dropped or lost.

    A lease is lost only when etcd says so, and then its `lost` is called once. Silence breaks the link instead,
    early enough for the next link to renew in time. Replies may come in any order.
    """

    def __init__(self, etcd: Etcd) -> None:
        self.pacer = Pacer()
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
        return lease

    def drop(self, lease: Lease) -> None:
        self._leases.pop(lease.id, None)

    async def run(self) -> None:
        await self._etcd.sustain(self._renew, lambda _: None)

    def _plan(self, lease: Lease, asked: float) -> None:
        # Counted from the request, since etcd's clock starts before its reply arrives.
        lease.due = asked + lease.ttl / _RENEWALS_PER_TTL
        heapq.heappush(self._schedule, (lease.due, lease.id))
        self._planned.notify()

    async def _renew(self, link: Link) -> None:
        self._schedule = sorted((lease.due, lease.id) for lease in self._leases.values())
        unanswered: dict[int, _Batch] = {}
        streams: list[Stream[pb.LeaseReply]] = []
        with ExitStack() as opened:
            async with background() as tasks:
                while True:
                    while not streams or len(streams) < min(_MOST_STREAMS, len(self._leases) // _LEASES_A_STREAM):
                        streams.append(opened.enter_context(link.stream("Lease/LeaseKeepAlive", pb.LeaseReply)))
                        tasks.start_soon(self._take_replies, streams[-1], unanswered)
                    leases = await self._due()
                    batch = _Batch({lease.id: lease for lease in leases}, anyio.current_time())
                    unanswered.update(dict.fromkeys(batch.leases, batch))
                    tasks.start_soon(_expect_replies, link, batch, [lease.ttl for lease in leases])
                    unsent, (first, *others) = iter(leases), streams[: len(leases)]
                    with self.pacer.renewing():
                        if others:
                            await gather(partial(_send, stream, unsent) for stream in (first, *others))
                        else:  # Tasks would cost as much again as the renewal.
                            await _send(first, unsent)

    async def _take_replies(self, stream: Stream[pb.LeaseReply], unanswered: dict[int, _Batch]) -> None:
        while True:
            reply = await stream.receive()
            if (batch := unanswered.pop(reply.id, None)) is None:
                continue
            lease = batch.leases.pop(reply.id)
            if reply.ttl > 0:
                _lateness.record(max(0, anyio.current_time() - lease.due))
                self._plan(lease, batch.asked)
            elif self._leases.pop(lease.id, None):
                lease.lost(lease)
            if not batch.leases:
                batch.answered.set()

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


async def _send(stream: Stream[pb.LeaseReply], leases: Iterator[Lease]) -> None:
    for lease in leases:
        await stream.send(pb.LeaseId(id=lease.id))


async def _expect_replies(link: Link, batch: _Batch, ttls: list[int]) -> None:
    """Break the link if it is silent. Late replies are waited for, if the link proves alive."""
    patience = min(link.timing.ping_timeout, max(1, min(ttls) / 4))
    with link.deadline(max(ttls) / _RENEWALS_PER_TTL + _PROXY_DELAY):
        with link.deadline(patience):
            with anyio.move_on_after(patience / 4):
                await batch.answered.wait()
            if batch.leases:
                await link.ping()
        await batch.answered.wait()
