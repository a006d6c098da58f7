"""Keeps all of a connection's leases alive."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import anyio
from anyio.abc import TaskGroup

from .._support.pacer import Pacer
from .._support.tasks import background, gather
from .._support.telemetry import meter
from . import etcd_pb2 as pb
from .connection import Etcd
from .lease_schedule import LeaseSchedule
from .link import Link, Stream

_RENEWALS_PER_TTL = 3
# A stream takes one message at a time, and on a busy host each waits milliseconds for gRPC's threads.
_LEASES_A_STREAM, _MOST_STREAMS = 50, 32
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


class _Batch:
    """Renewals that were sent together. It puts itself among the `overdue` unless they are soon answered."""

    def __init__(self, leases: list[Lease], ping_timeout: float, overdue: "asyncio.Queue[_Batch]") -> None:
        self.unanswered = {lease.id: lease for lease in leases}
        self.asked = anyio.current_time()
        self._ttls = [lease.ttl for lease in leases]
        self._patience = min(ping_timeout, max(1, min(self._ttls) / 4))
        self._answered = asyncio.Event()
        self._timer = asyncio.get_running_loop().call_later(self._patience / 4, overdue.put_nowait, self)

    def take_reply(self, lease_id: int) -> Lease:
        lease = self.unanswered.pop(lease_id)
        if not self.unanswered:
            self._timer.cancel()
            self._answered.set()
        return lease

    async def expect_replies(self, link: Link) -> None:
        """Break the link if it is silent. Late replies are waited for, if the link proves alive."""
        waited = self._patience / 4
        with link.deadline(max(self._ttls) / _RENEWALS_PER_TTL + _PROXY_DELAY - waited):
            with link.deadline(self._patience - waited):
                if self.unanswered:
                    await link.ping()
            await self._answered.wait()


class LeaseRenewer:
    """Renews each lease three times in its TTL, on whatever link there is, until it is dropped or lost.

    A lease is lost only when etcd says so, and then its `lost` is called once. Silence breaks the link instead,
    early enough for the next link to renew in time. Replies may come in any order.
    """

    def __init__(self, etcd: Etcd) -> None:
        self.pacer = Pacer()
        self._etcd = etcd
        self._leases: dict[int, Lease] = {}
        self._schedule = LeaseSchedule()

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
        self._schedule.add(lease.due, lease.id)

    async def _renew(self, link: Link) -> None:
        self._schedule = LeaseSchedule((lease.due, lease.id) for lease in self._leases.values())
        unanswered: dict[int, _Batch] = {}
        streams: list[Stream[pb.LeaseReply]] = []
        overdue: asyncio.Queue[_Batch] = asyncio.Queue()
        with ExitStack() as opened:
            async with background() as tasks:
                tasks.start_soon(_expect_overdue_replies, overdue, link, tasks)
                while True:
                    while not streams or len(streams) < min(_MOST_STREAMS, len(self._leases) // _LEASES_A_STREAM):
                        streams.append(opened.enter_context(link.stream("Lease/LeaseKeepAlive", pb.LeaseReply)))
                        tasks.start_soon(self._take_replies, streams[-1], unanswered)
                    leases = await self._due()
                    batch = _Batch(leases, link.timing.ping_timeout, overdue)
                    unanswered.update(dict.fromkeys(batch.unanswered, batch))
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
            lease = batch.take_reply(reply.id)
            if reply.ttl > 0:
                _lateness.record(max(0, anyio.current_time() - lease.due))
                self._plan(lease, batch.asked)
            elif self._leases.pop(lease.id, None):
                lease.lost(lease)

    async def _due(self) -> list[Lease]:
        while True:
            if leases := [self._leases[each] for each in await self._schedule.take_due() if each in self._leases]:
                return leases


async def _send(stream: Stream[pb.LeaseReply], leases: Iterator[Lease]) -> None:
    for lease in leases:
        await stream.send(pb.LeaseId(id=lease.id))


async def _expect_overdue_replies(overdue: asyncio.Queue[_Batch], link: Link, tasks: TaskGroup) -> None:
    while True:
        tasks.start_soon((await overdue.get()).expect_replies, link)
