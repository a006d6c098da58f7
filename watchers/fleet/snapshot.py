"""An immutable view of a fleet, and the difference between two."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct
from rpds import HashTrieMap

from .entries import Entry, Exclusion, Group, Verdict, Worker

V = TypeVar("V")

Status = Literal["live", "stale", "closed"]


class EntryMap(Mapping[str, V], Generic[V]):
    """Entries by name, in no set order. Successive snapshots share what has not changed."""

    __slots__ = ("trie",)

    def __init__(self, trie: "HashTrieMap[str, V] | None" = None) -> None:
        self.trie: HashTrieMap[str, V] = HashTrieMap() if trie is None else trie

    def __getitem__(self, name: str) -> V:
        return self.trie[name]

    def __contains__(self, name: object) -> bool:
        return name in self.trie

    def __iter__(self) -> Iterator[str]:
        return iter(self.trie)

    def __len__(self) -> int:
        return len(self.trie)

    def __repr__(self) -> str:
        return repr(dict(sorted(self.items())))


class Journal:
    """The names that changed lately in one line of snapshots, so that a difference costs only its size."""

    def __init__(self) -> None:
        self._kept: tuple[int, list[str]] = (0, [])  # Swapped whole, since other threads read it.
        self.index: Any = None
        """Kept here by selection, which follows the same line."""

    @property
    def end(self) -> int:
        start, names = self._kept
        return start + len(names)

    def record(self, changed: Iterable[str], fleet_size: int) -> None:
        start, names = self._kept
        names.extend(changed)
        # Further back than the fleet is large, comparing everything costs no more.
        keep = max(1024, fleet_size)
        if len(names) > 2 * keep:
            self._kept = (start + len(names) - keep, names[-keep:])

    def between(self, one: int, other: int) -> set[str] | None:
        start, names = self._kept
        low, high = sorted((one, other))
        return set(names[low - start : high - start]) if low >= start or low == high else None


@dataclass(frozen=True, slots=True)
class Changes:
    """What turns one snapshot into another. It is false when they hold the same."""

    added: dict[str, Worker] = field(default_factory=dict)
    updated: dict[str, Worker] = field(default_factory=dict)
    removed: dict[str, Worker] = field(default_factory=dict)
    """As they last were."""
    excluded: dict[str, Exclusion | None] = field(default_factory=dict)
    """New and changed exclusions, and None for each that has ended."""
    groups: dict[str, Group | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.added or self.updated or self.removed or self.excluded or self.groups)

    def entries(self) -> dict[str, Entry | None]:
        """What each changed name now stands for."""
        return {**dict.fromkeys(self.removed), **self.excluded, **self.added, **self.updated, **self.groups}


class Snapshot(Struct, frozen=True, eq=False):
    """The fleet at one etcd revision."""

    revision: int
    status: Status
    workers: EntryMap[Worker]
    excluded: EntryMap[Exclusion]
    groups: EntryMap[Group]
    error: str
    """Why the status is `stale`."""
    _journal: Journal
    _position: int

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Snapshot)
            and (self.revision, self.status) == (other.revision, other.status)
            and not self.changes_since(other)
        )

    def __hash__(self) -> int:
        return hash(self.revision)

    def __repr__(self) -> str:
        return f"<Snapshot {self.revision} {self.status}: {len(self.workers)} workers, {len(self.excluded)} excluded>"

    def get(self, name: str) -> Verdict | None:
        """The worker or the exclusion with this name."""
        return self.workers.trie.get(name) or self.excluded.trie.get(name)

    def verdicts(self) -> Iterator[Verdict]:
        yield from self.workers.trie.values()
        yield from self.excluded.trie.values()

    def changes_since(self, older: "Snapshot") -> Changes:
        """Works between any two snapshots. Within one watch, it costs only as much as has changed."""
        names = self._journal.between(older._position, self._position) if older._journal is self._journal else None
        if names is None:
            names = {
                *self.workers,
                *older.workers,
                *self.excluded,
                *older.excluded,
                *self.groups,
                *older.groups,
            }
        changes = Changes()
        for name in names:
            old, new = older.workers.trie.get(name), self.workers.trie.get(name)
            if new is None:
                if old is not None:
                    changes.removed[name] = old
            elif old is None:
                changes.added[name] = new
            elif new != old:
                changes.updated[name] = new
            if old is None or new is None:
                if (exclusion := self.excluded.trie.get(name)) != older.excluded.trie.get(name):
                    changes.excluded[name] = exclusion
                if (group := self.groups.trie.get(name)) != older.groups.trie.get(name):
                    changes.groups[name] = group
        return changes
