"""Watch streams.

Every watch starts from now, and its user reads after etcd confirms it. That leaves no gap, and never names
a revision that a compaction, wipe or restore could have made meaningless. Fragmenting is left off, so
each reply holds whole revisions.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from .._support.tasks import background
from ..errors import Compacted, EtcdError
from . import etcd_pb2 as pb
from .connection import Etcd
from .failures import interpret
from .link import Link, Stream
from .ops import Span


async def follow(
    link: Link, span: Span, started: Callable[[int], object], deliver: Callable[[Sequence[pb.Event]], None]
) -> None:
    """Hand over the span's events, whole revisions at a time and in order, until an error.

    `started` gets etcd's revision once the watch is open. No event after that revision is left out.
    """
    with link.stream("Watch/Watch", pb.WatchReply) as stream:
        with link.deadline(link.timing.ping_timeout):
            await stream.send(_create(span))
            _refuse_if_cancelled(link, created := await stream.receive())
        started(created.header.revision)
        while True:
            reply = await stream.receive()
            _refuse_if_cancelled(link, reply)
            if events := reply.events:
                deliver(events)


@dataclass(eq=False)
class _Subscriber:
    spans: Sequence[Span]
    notify: Callable[[int | None], None]
    ids: list[int] = field(default_factory=list)
    """Of its watches on the present stream."""
    unconfirmed: int = 0


class KeyWatcher:
    """Tells many subscribers, over one stream, when their few keys change.

    No change goes untold: a subscriber gets its revision, or a later None that asks it to read the keys again.
    A None follows each break, and each time that all its watches are confirmed.
    """

    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd
        self._subscribers: set[_Subscriber] = set()
        self._start_over()

    @contextmanager
    def watching(self, spans: Sequence[Span], notify: Callable[[int | None], None]) -> Iterator[None]:
        """Call `notify` with the revision of each change, or with None when some may have been missed."""
        subscriber = _Subscriber(spans, notify)
        self._subscribers.add(subscriber)
        self._ask_for(subscriber)
        try:
            yield
        finally:
            self._subscribers.remove(subscriber)
            for watch_id in subscriber.ids:
                del self._by_id[watch_id]
                self._outbox.put_nowait(pb.Watch(cancel=pb.Watch.Cancel(watch_id=watch_id)))

    async def run(self) -> None:
        await self._etcd.sustain(self._listen, self._interrupted)

    def _start_over(self) -> None:
        # `etcd grpc-proxy` ignores our ids, and numbers each stream's watches from 0. So we do the same.
        self._ids = itertools.count()
        self._by_id: dict[int, _Subscriber] = {}
        self._outbox: asyncio.Queue[pb.Watch] = asyncio.Queue()
        for subscriber in self._subscribers:
            self._ask_for(subscriber)

    def _ask_for(self, subscriber: _Subscriber) -> None:
        subscriber.ids = [next(self._ids) for _ in subscriber.spans]
        subscriber.unconfirmed = len(subscriber.ids)
        for watch_id, span in zip(subscriber.ids, subscriber.spans, strict=True):
            self._by_id[watch_id] = subscriber
            self._outbox.put_nowait(_create(span, watch_id))

    def _interrupted(self, _: EtcdError) -> None:
        for subscriber in self._subscribers:
            subscriber.notify(None)

    async def _listen(self, link: Link) -> None:
        self._start_over()
        with link.stream("Watch/Watch", pb.WatchReply) as stream:
            async with background() as tasks:
                tasks.start_soon(self._send_all, stream)
                while True:
                    reply = await stream.receive()
                    subscriber = self._by_id.get(reply.watch_id)
                    if subscriber or reply.created:  # A refusal carries no id of ours.
                        _refuse_if_cancelled(link, reply)
                    if subscriber:
                        subscriber.unconfirmed -= reply.created
                        if reply.created and subscriber.unconfirmed <= 0:
                            subscriber.notify(None)
                        for event in reply.events:
                            subscriber.notify(event.kv.mod_revision)

    async def _send_all(self, stream: Stream[pb.WatchReply]) -> None:
        while True:
            await stream.send(await self._outbox.get())


def _create(span: Span, watch_id: int = 0) -> pb.Watch:
    return pb.Watch(create=pb.Watch.Create(key=span.start, range_end=span.end, watch_id=watch_id))


def _refuse_if_cancelled(link: Link, reply: pb.WatchReply) -> None:
    if reply.canceled:
        if reply.compact_revision:
            raise Compacted(f"etcd at {link.address} compacted events before it could send them")
        raise interpret(link.address, reply.cancel_reason)
