"""Watch streams.

Every watch starts from now, and its user reads after etcd confirms it. That leaves no gap, and never names
a revision that a compaction, wipe or restore could have made meaningless. Fragmenting is left off, so
each reply holds whole revisions.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from .._support.tasks import background
from ..errors import Compacted, EtcdError
from . import etcd_pb2 as pb
from .connection import Etcd
from .failures import interpret
from .link import Link, Stream
from .ops import Span


async def follow(
    link: Link, span: Span, started: Callable[[], None], deliver: Callable[[Sequence[pb.Event]], None]
) -> None:
    """Hand over the span's events, whole revisions at a time and in order, until an error."""
    with link.stream("Watch/Watch", pb.WatchReply) as stream:
        with link.deadline(link.timing.ping_timeout):
            await stream.send(_create(span))
            _refuse_if_cancelled(link, await stream.receive())
        started()
        while True:
            reply = await stream.receive()
            _refuse_if_cancelled(link, reply)
            if events := reply.events:
                deliver(events)


class KeyWatcher:
    """Tells many owners, over one stream, when their few keys change."""

    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd
        self._ids = itertools.count(1)
        self._watches: dict[int, tuple[Span, Callable[[int | None], None], bool]] = {}
        self._outbox: asyncio.Queue[pb.Watch] = asyncio.Queue()

    @contextmanager
    def watching(self, spans: Sequence[Span], notify: Callable[[int | None], None]) -> Iterator[None]:
        """Call `notify` with the revision of each change, or with None when some may have been missed."""
        ids = [next(self._ids) for _ in spans]
        for watch_id, span in zip(ids, spans, strict=True):
            self._watches[watch_id] = (span, notify, watch_id == ids[-1])
            self._outbox.put_nowait(_create(span, watch_id))
        try:
            yield
        finally:
            for watch_id in ids:
                del self._watches[watch_id]
                self._outbox.put_nowait(pb.Watch(cancel=pb.Watch.Cancel(watch_id=watch_id)))

    async def run(self) -> None:
        await self._etcd.sustain(self._listen, self._interrupted)

    def _interrupted(self, _: EtcdError) -> None:
        for _span, notify, is_last in self._watches.values():
            if is_last:
                notify(None)

    async def _listen(self, link: Link) -> None:
        self._outbox = asyncio.Queue()
        for watch_id, (span, *_) in self._watches.items():
            self._outbox.put_nowait(_create(span, watch_id))
        with link.stream("Watch/Watch", pb.WatchReply) as stream:
            async with background() as tasks:
                tasks.start_soon(self._send_all, stream)
                while True:
                    reply = await stream.receive()
                    watch = self._watches.get(reply.watch_id)
                    if watch or reply.created:  # A refusal carries no id of ours.
                        _refuse_if_cancelled(link, reply)
                    if watch:
                        _, notify, is_last = watch
                        if reply.created and is_last:
                            notify(None)
                        for event in reply.events:
                            notify(event.kv.mod_revision)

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
