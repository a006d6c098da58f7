"""Workers by facet, so that selecting costs as much as the result, not the fleet.

An index is built when a line of snapshots is first selected from, and then follows only its changes.
"""

import threading
from collections.abc import Collection

from .entries import Worker
from .selector import Facet, Selector, facets
from .snapshot import Snapshot

_lock = threading.Lock()  # Snapshots are shared with the threads of the sync interface.


class _Index:
    def __init__(self, snapshot: Snapshot) -> None:
        self._at = snapshot
        self._names: dict[Facet, set[str]] = {}
        for worker in snapshot.workers.values():
            self._add(worker)

    def rarest(self, snapshot: Snapshot, required: Collection[Facet]) -> list[str]:
        """The workers with whichever of these facets the fewest have."""
        if snapshot is not self._at:
            changes = snapshot.changes_since(self._at)
            for name in (*changes.removed, *changes.updated):
                self._remove(self._at.workers[name])
            for worker in (*changes.added.values(), *changes.updated.values()):
                self._add(worker)
            self._at = snapshot
        return list(min((self._names.get(facet, ()) for facet in required), key=len))

    def _add(self, worker: Worker) -> None:
        for facet in facets(worker):
            self._names.setdefault(facet, set()).add(worker.name)

    def _remove(self, worker: Worker) -> None:
        for facet in set(facets(worker)):
            self._names[facet].discard(worker.name)
            if not self._names[facet]:
                del self._names[facet]


def matching(snapshot: Snapshot, where: Selector) -> dict[str, Worker]:
    """The routable workers that the selector matches."""
    workers = snapshot.workers
    if not where.required:
        return {name: worker for name, worker in workers._trie.items() if where.matches(worker)}
    with _lock:
        journal = snapshot._journal
        journal.index = journal.index or _Index(snapshot)
        names = journal.index.rarest(snapshot, where.required)
    return {name: worker for name in names if where.matches(worker := workers[name])}
