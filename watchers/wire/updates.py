"""Snapshots and deltas as `Update` messages.

Protobuf messages merge when their bytes are joined, so each entry is encoded once and spliced into
every update that holds it.
"""

import time
from collections.abc import Iterable, Iterator

from ..fleet.entries import Entry, Exclusion, Group, Worker
from ..fleet.snapshot import Snapshot
from ..sources.publisher import Publisher
from . import discovery_pb2 as pb
from .messages import (
    exclusion_message,
    group_message,
    read_exclusion,
    read_group,
    read_worker,
    status_message,
    worker_message,
)

# Small enough that encoding one doesn't hold the event loop.
PART_BYTES = 256 * 1024
# With a part's worth of other entries, still within a default client's 4 MiB.
MAX_ENTRY_BYTES = 3584 * 1024
_RECENT_DELTAS = 8


class Encoder:
    """Shared by the subscribers of one view."""

    def __init__(self, view: Publisher) -> None:
        self._view = view
        self._entries: dict[str, tuple[Entry, bytes]] = {}
        self._recent: list[tuple[Snapshot, Snapshot, list[bytes]]] = []

    def snapshot(self, snapshot: Snapshot) -> Iterator[bytes]:
        rolls = snapshot.workers, snapshot.excluded, snapshot.groups
        return self._parts(snapshot, ((name, roll[name]) for roll in rolls for name in sorted(roll)), whole=True)

    def delta(self, older: Snapshot, newer: Snapshot) -> Iterable[bytes]:
        for start, end, parts in self._recent:
            if start is older and end is newer:
                return parts
        entries = newer.changes_since(older).entries()
        lazy = self._parts(newer, sorted(entries.items()), whole=False)
        if len(entries) > 64:  # Made as it is sent, so that a slow subscriber holds one part at a time.
            return lazy
        self._recent = [(older, newer, parts := list(lazy)), *self._recent[: _RECENT_DELTAS - 1]]
        return parts

    def heartbeat(self, snapshot: Snapshot) -> bytes:
        return self._head(snapshot, whole=False, more=False)

    def _parts(self, snapshot: Snapshot, entries: Iterable[tuple[str, Entry | None]], whole: bool) -> Iterator[bytes]:
        if len(self._entries) > 1024 + 2 * (len(snapshot.workers) + len(snapshot.excluded)):
            self._entries.clear()
        part = bytearray()
        for name, entry in entries:
            if len(part) > PART_BYTES:
                yield self._head(snapshot, whole, more=True) + part
                part.clear()
            part += self._encode(name, entry)
        yield self._head(snapshot, whole, more=False) + part

    def _head(self, snapshot: Snapshot, whole: bool, more: bool) -> bytes:
        return pb.Update(
            revision=snapshot.revision,
            status=status_message(snapshot.status),
            snapshot=whole,
            more=more,
            error=snapshot.error,
            confirmed_seconds_ago=round(time.time() - self._view.upstream.confirmed_at, 3),
        ).SerializeToString()

    def _encode(self, name: str, entry: Entry | None) -> bytes:
        if entry is None:
            return pb.Update(removed=[name]).SerializeToString()
        known = self._entries.get(name)
        if known is None or known[0] is not entry:
            known = self._entries[name] = (entry, entry_update(entry).SerializeToString())
        return known[1]


def entry_update(entry: Entry) -> pb.Update:
    match entry:
        case Worker():
            update = pb.Update(workers=[worker_message(entry)])
        case Exclusion():
            update = pb.Update(excluded=[exclusion_message(entry)])
        case Group():
            update = pb.Update(groups=[group_message(entry)])
    if (size := update.ByteSize()) > MAX_ENTRY_BYTES:
        reason = f"it takes {size:,} bytes over gRPC, where the limit is {MAX_ENTRY_BYTES:,}"
        return pb.Update(excluded=[pb.Exclusion(name=entry.name, state="invalid", reason=reason)])
    return update


def read_entries(update: pb.Update) -> dict[str, Entry | None]:
    return {
        **dict.fromkeys(update.removed),
        **{each.name: read_worker(each) for each in update.workers},
        **{each.name: read_exclusion(each) for each in update.excluded},
        **{each.name: read_group(each) for each in update.groups},
    }
