"""A line of snapshots. Entries are staged, then published whole, and only a change wakes a listener."""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
from msgspec.structs import replace
from rpds import HashTrieMap

from rollbook.discovery._support.latest import Latest
from rollbook.discovery.errors import AccessDenied, Closed, InvalidInput, RollbookError

from ..fleet.entries import Entry, Exclusion, Group, Worker
from ..fleet.snapshot import EntryMap, Journal, Snapshot, Status


@dataclass
class Upstream:
    """What is known of where a view comes from. A narrowed view shares its parent's."""

    confirmed_at: float = 0.0
    signed_off: Set[str] = frozenset()
    """While listeners run: the workers that have just removed themselves."""
    progress: Latest[RollbookError | None] = field(default_factory=lambda: Latest(None))
    """Set on each failure, and on the first snapshot."""


class Publisher:
    def __init__(self, upstream: Upstream | None = None) -> None:
        self.upstream = upstream or Upstream()
        self.synced = False
        self._journal = Journal()
        self.current = Snapshot(0, "stale", EntryMap(), EntryMap(), EntryMap(), "not synced yet", self._journal, 0)
        self._listeners: dict[Callable[[Snapshot], None], None] = {}
        self._changed: list[str] = []
        self._discard_staged()

    @contextmanager
    def listening(self, listener: Callable[[Snapshot], None]) -> Iterator[None]:
        """`listener` runs on the event path: it must be quick, and must not raise."""
        self._listeners[listener] = None
        try:
            yield
        finally:
            del self._listeners[listener]

    async def until_synced(self, timeout: float) -> None:
        """A list that is under way may take longer than `timeout`; failures may not."""
        progress = self.upstream.progress
        with anyio.move_on_after(timeout):
            await progress.until(lambda error: self.synced or isinstance(error, AccessDenied | InvalidInput | Closed))
        error = await progress.until(lambda error: self.synced or error)
        if error and not self.synced:
            raise type(error)(str(error))

    def stage(self, entries: Mapping[str, Entry | None]) -> None:
        puts: dict[type, dict[str, Any]] = {}
        tries, changed = self._staged, self._changed
        for name, new in entries.items():
            old = None
            for kind, trie in tries.items():
                if name in trie:
                    old = trie[name]
                    if kind is not type(new):
                        tries[kind] = trie.remove(name)
                    break
            if new != old:
                changed.append(name)
            # An equal entry is stored too, so that the records of an earlier list can be freed.
            if new is not None:
                puts.setdefault(type(new), {})[name] = new
        for kind, some in puts.items():
            tries[kind] = tries[kind].update(some) if len(some) > 1 else tries[kind].insert(*some.popitem())

    def publish(self, revision: int, status: Status = "live", error: str = "") -> None:
        current = self.current
        if self.synced and not self._changed and (status, error) == (current.status, current.error):
            return
        workers, excluded, groups = self._staged.values()
        if self.synced:
            self._journal.record(self._changed, len(workers) + len(excluded))
        else:
            self._journal = Journal()
        self._changed = []
        rolls = EntryMap(workers), EntryMap(excluded), EntryMap(groups)
        self._announce(Snapshot(revision, status, *rolls, error, self._journal, self._journal.end))
        if not self.synced:
            self.synced = True
            self.upstream.progress.set(None)

    def interrupt(self, error: RollbookError) -> None:
        """Keep the last snapshot, as stale."""
        self._discard_staged()
        self.upstream.progress.set(error)
        if self.synced and self.current.status == "live":
            self._announce(replace(self.current, status="stale", error=str(error)))

    def close(self) -> None:
        """For readers that outlive the connection."""
        self.upstream.progress.set(Closed("the connection is closed"))
        self._announce(replace(self.current, status="closed"))

    def _announce(self, snapshot: Snapshot) -> None:
        self.current = snapshot
        for listener in self._listeners:
            listener(snapshot)

    def _discard_staged(self) -> None:
        current = self.current
        self._changed = []
        self._staged: dict[type, HashTrieMap[str, Any]] = {
            Worker: current.workers.trie,
            Exclusion: current.excluded.trie,
            Group: current.groups.trie,
        }
