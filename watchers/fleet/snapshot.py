"""An immutable view of a fleet, and the difference between two."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct
from rpds import HashTrieMap

from rollbook.discovery._support.pydantic_field import PydanticField
from rollbook.discovery.format.keys import Scope, manifest_name

from .entries import KINDS, Entry, Exclusion, Group, Manifest, Verdict, Worker
from .selector import ANY, Selector

V = TypeVar("V")

Status = Literal["live", "stale", "closed"]
_OTHER_SECTIONS = [section for kind, section in KINDS.items() if kind is not Worker]


class EntryMap(Mapping[str, V], Generic[V]):
    """Entries by name, in no set order. Successive snapshots share what has not changed."""

    __slots__ = ("_trie",)

    def __init__(self, trie: "HashTrieMap[str, V]") -> None:
        self._trie = trie

    def __getitem__(self, name: str) -> V:
        return self._trie[name]

    def __contains__(self, name: object) -> bool:
        return name in self._trie

    def __iter__(self) -> Iterator[str]:
        return iter(self._trie)

    def __len__(self) -> int:
        return len(self._trie)

    def __repr__(self) -> str:
        return repr(dict(sorted(self.items())))


class Journal:
    """The names that changed lately in one line of snapshots, so that a difference costs only its size."""

    def __init__(self, scope: Scope = (), where: Selector = ANY) -> None:
        self.scope, self.where = scope, where
        """What the line is a view of."""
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
    manifests: dict[str, Manifest | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.added or self.updated or self.removed or any(getattr(self, each) for each in _OTHER_SECTIONS))

    def entries(self) -> dict[str, Entry | None]:
        """What each changed name now stands for."""
        entries: dict[str, Entry | None] = dict.fromkeys(self.removed)
        for section in _OTHER_SECTIONS:
            entries |= {name: entry for name, entry in getattr(self, section).items() if entry or name not in entries}
        return entries | self.added | self.updated

    def verdict_names(self) -> set[str]:
        """The changed workers and exclusions."""
        return {*self.added, *self.updated, *self.removed, *self.excluded}


class Snapshot(Struct, PydanticField, frozen=True, eq=False):
    """The fleet at one etcd revision. It never changes, so it can be kept, and shared between threads."""

    revision: int
    status: Status
    error: str
    """Why the status is `stale`."""
    _journal: Journal
    _position: int
    # The sections, in the order of `KINDS`.
    workers: EntryMap[Worker]
    excluded: EntryMap[Exclusion]
    groups: EntryMap[Group]
    manifests: EntryMap[Manifest]

    @classmethod
    def _of(cls, revision: int, entries: Iterable[Entry], scope: Scope = ()) -> "Snapshot":
        """One that belongs to no watch."""
        by_kind: dict[type, dict[str, Any]] = {kind: {} for kind in KINDS}
        for entry in entries:
            by_kind[type(entry)][entry.name] = entry
        return cls(revision, "live", "", Journal(scope), 0, *(EntryMap(HashTrieMap(each)) for each in by_kind.values()))

    @classmethod
    def _document_type(cls) -> Any:
        from .documents import SnapshotDocument

        return SnapshotDocument

    def _sections(self) -> dict[str, EntryMap[Any]]:
        return {section: getattr(self, section) for section in KINDS.values()}

    def _tries(self) -> "list[HashTrieMap[str, Any]]":
        return [section._trie for section in self._sections().values()]

    def _names(self) -> Iterator[str]:
        return chain(*self._tries())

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
        return self.workers._trie.get(name) or self.excluded._trie.get(name)

    def manifest(self, namespace: str, model: str) -> Manifest | None:
        return self.manifests._trie.get(manifest_name(namespace, model))

    def _has_all_of(self, model: str) -> bool:
        """Whether none of the model's workers can be missing only because the view is narrow."""
        return len(self._journal.scope) < 2 and self._journal.where.spares(model)

    def _shows_all_of(self, namespace: str, model: str) -> bool:
        return self._has_all_of(model) and self._journal.scope in ((), (namespace,))

    def verdicts(self) -> Iterator[Verdict]:
        yield from self.workers._trie.values()
        yield from self.excluded._trie.values()

    def _idle_workers(self) -> Iterator[Worker]:
        """Those with a card that would take traffic, and can't now."""
        return (each.worker for each in self.excluded._trie.values() if each.worker and each.state != "headless")

    def _touched_since(self, older: "Snapshot") -> set[str]:
        """Every name that may have changed."""
        names = self._journal.between(older._position, self._position) if older._journal is self._journal else None
        return {*self._names(), *older._names()} if names is None else names

    def changes_since(self, older: "Snapshot") -> Changes:
        """Works between any two snapshots. Within one watch, it costs only as much as has changed."""
        changes = Changes()
        were, are, others = older.workers._trie, self.workers._trie, []
        for name in self._touched_since(older):
            old, new = were.get(name), are.get(name)
            if old is None or new is None:
                others.append(name)
                if old is not None:
                    changes.removed[name] = old
                elif new is not None:
                    changes.added[name] = new
            elif new != old:
                changes.updated[name] = new
        for section in _OTHER_SECTIONS if others else ():
            before, after, changed = (
                getattr(older, section)._trie,
                getattr(self, section)._trie,
                getattr(changes, section),
            )
            for name in others if before or after else ():
                if (entry := after.get(name)) != before.get(name):
                    changed[name] = entry
        return changes
