"""Turning changed entries into a line of snapshots."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Protocol

from msgspec.structs import replace

from rollbook.discovery._support.latest import Latest
from rollbook.discovery.format.frontends import Frontend
from rollbook.discovery.format.keys import Scope

from ..fleet.entries import KINDS, Entry
from ..fleet.selector import ANY, Selector
from ..fleet.snapshot import EntryMap, Journal, Snapshot, Status


class Upstream(Protocol):
    """What is known of where the snapshots come from. These move without waking anyone."""

    @property
    def applied_revision(self) -> int:
        """Every change up to this revision is in the current snapshot, also those that changed nothing in it."""

    @property
    def confirmed_at(self) -> float:
        """When etcd last proved the snapshot current, as `time.time()` counts."""

    @property
    def unconfirmed_for(self) -> float:
        """The seconds since then, by a clock that can't be set."""

    @property
    def lost(self) -> Container[str]:
        """Workers whose leases ended lately, without their signing off."""

    @property
    def roll_call(self) -> Latest[int]:
        """The last revision that frontends must report on. It is set after that revision's snapshot is published."""

    def announcing(self, describe: Callable[[], Frontend], news: Latest[None]) -> AbstractAsyncContextManager[None]:
        """Make a frontend known for the block, and report on it after each `news`."""


class Publisher:
    """One line of snapshots.

    Entries are staged, in as many steps as suit the caller, and then published whole. Listeners hear of each
    snapshot, and there is a new one only when an entry or the status differs from the last.
    """

    def __init__(self, upstream: Upstream, scope: Scope = (), where: Selector = ANY) -> None:
        self.upstream, self.scope, self.where = upstream, scope, where
        self.has_published = False
        self.current = replace(Snapshot._of(0, ()), status="stale", error="not synced yet")
        self._journal = self.current._journal
        self._listeners: dict[Callable[[Snapshot], None], None] = {}
        self.discard_staged()

    @contextmanager
    def listening(self, listener: Callable[[Snapshot], None]) -> Iterator[None]:
        """`listener` runs on the event path: it must be quick, and must not raise."""
        self._listeners[listener] = None
        try:
            yield
        finally:
            del self._listeners[listener]

    def stage(self, entries: Mapping[str, Entry | None]) -> None:
        """None removes the name."""
        puts: defaultdict[type, dict[str, Any]] = defaultdict(dict)
        staged, replaced = self._staged, self._replaced
        for name, new in entries.items():
            old = None
            for kind, section in staged.items() if self.has_published or name in replaced else ():
                if section._trie and (old := section._trie.get(name)) is not None:
                    if kind is not type(new):
                        staged[kind] = EntryMap(section._trie.remove(name))
                    break
            if replaced.setdefault(name, old) == new:
                del replaced[name]
            # An equal entry is stored too, so that the records of an earlier list can be freed.
            if new is not None:
                puts[type(new)][name] = new
        for kind, some in puts.items():
            trie = staged[kind]._trie
            staged[kind] = EntryMap(trie.update(some) if len(some) > 1 else trie.insert(*some.popitem()))

    def discard_staged(self) -> None:
        self._replaced: dict[str, Entry | None] = {}  # What is published, where the staged entry differs.
        self._staged: dict[type, EntryMap[Any]] = dict(zip(KINDS, self.current._sections().values(), strict=True))

    def publish(self, revision: int, status: Status = "live", error: str = "") -> None:
        current = self.current
        if not self.has_published:
            self.has_published, self._journal = True, Journal(self.scope, self.where)
        elif self._replaced or (status, error) != (current.status, current.error):
            self._journal.record(self._replaced, len(current.workers._trie) + len(current.excluded._trie))
        else:
            return
        self._replaced = {}
        self._announce(Snapshot(revision, status, error, self._journal, self._journal.end, *self._staged.values()))

    def set_status(self, status: Status, error: str = "") -> None:
        """The last snapshot again, with another status. What is staged stays so."""
        if status != self.current.status:
            self._announce(replace(self.current, status=status, error=error))

    def _announce(self, snapshot: Snapshot) -> None:
        self.current = snapshot
        for listener in self._listeners:
            listener(snapshot)
