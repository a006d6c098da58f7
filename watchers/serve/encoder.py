"""A view as `Update` messages and other bytes, each made once."""

import operator
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, TypeVar

import anyio
from anyio import to_thread
from anyio.lowlevel import RunVar

from ..fleet.entries import Entry
from ..fleet.snapshot import Snapshot
from ..sources.publisher import Publisher
from ..wire import discovery_pb2 as pb
from ..wire.messages import status_message
from ..wire.updates import PART_BYTES, entry_update

T = TypeVar("T")

_RECENT_DELTAS = 8
_MOST_SHARED = 256  # Entries. A rest gathers about this many at the highest rate that etcd takes.
# One thread renders at a time. Each further one would take a share of the interpreter from the event loop.
_turn_to_render = RunVar[anyio.Lock]("turn to render")


class Encoder:
    """Encodes a view's current snapshot, for all of its subscribers.

    Protobuf messages merge when their bytes are joined, so each entry is encoded once and spliced into
    every update that holds it.
    """

    def __init__(self, view: Publisher) -> None:
        self._view = view
        self._entries: dict[str, tuple[Entry, bytes]] = {}
        self._recent: list[tuple[Snapshot, Snapshot, list[bytes]]] = []
        self._rendered: list[tuple[tuple[object, ...], Any]] = []

    def snapshot(self) -> Iterator[bytes]:
        sections = self._view.current._sections().values()
        entries = ((name, section[name]) for section in sections for name in sorted(section))
        return self._parts(self._head(snapshot=True), entries)

    def delta(self, older: Snapshot) -> Iterable[bytes]:
        newer = self._view.current
        for start, end, parts in self._recent:
            if start is older and end is newer:
                return parts
        entries, lost = newer.changes_since(older).entries(), self._view.upstream.lost
        lazy = self._parts(self._head(), sorted(entries.items()), {name for name in entries if name in lost})
        if len(entries) > _MOST_SHARED:  # Made as it is sent, so that a slow subscriber holds one part at a time.
            return lazy
        self._recent = [(older, newer, parts := list(lazy)), *self._recent[: _RECENT_DELTAS - 1]]
        return parts

    def heartbeat(self) -> bytes:
        return self._head()

    async def render(self, render: Callable[..., T], *arguments: object) -> tuple[Snapshot, T]:
        """The current snapshot, and `render(snapshot, *arguments)`, which runs in a thread."""
        turn = _turn_to_render.get(anyio.Lock())
        _turn_to_render.set(turn)
        async with turn:
            snapshot = self._view.current
            asked = (snapshot, render, *arguments)
            self._rendered = [each for each in self._rendered[-_RECENT_DELTAS:] if each[0][0] is snapshot]
            for known, body in self._rendered:
                if all(map(operator.is_, known, asked)):
                    return snapshot, body
            self._rendered.append((asked, body := await to_thread.run_sync(render, snapshot, *arguments)))
            return snapshot, body

    def _head(self, **fields: Any) -> bytes:
        snapshot, upstream = self._view.current, self._view.upstream
        return pb.Update(
            revision=snapshot.revision,
            applied_revision=upstream.applied_revision,
            status=status_message(snapshot.status),
            error=snapshot.error,
            confirmed_seconds_ago=upstream.unconfirmed_for,
            roll_call=upstream.roll_call.value,
            sent_at=time.monotonic(),
            **fields,
        ).SerializeToString()

    def _parts(
        self, head: bytes, entries: Iterable[tuple[str, Entry | None]], lost: Container[str] = ()
    ) -> Iterator[bytes]:
        if len(self._entries) > 1024 + 2 * sum(map(len, self._view.current._tries())):
            self._entries.clear()
        part = bytearray()
        for name, entry in entries:
            if len(part) > PART_BYTES:
                yield head + _MORE + part
                part.clear()
            part += self._encode(name, entry)
            if name in lost:
                part += pb.Update(lost=[name]).SerializeToString()
        yield head + part

    def _encode(self, name: str, entry: Entry | None) -> bytes:
        if entry is None:
            return pb.Update(removed=[name]).SerializeToString()
        known = self._entries.get(name)
        if known is None or known[0] is not entry:
            known = self._entries[name] = (entry, entry_update(entry).SerializeToString())
        return known[1]


_MORE = pb.Update(more=True).SerializeToString()
