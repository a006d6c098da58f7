"""The models whose workers have left lately."""

import time
from collections import OrderedDict
from collections.abc import Sequence

from rollbook.discovery.format.keys import Scope, scopes_of

from .entries import Worker
from .snapshot import Snapshot

_REMEMBERED_FOR = 3600.0
_MOST_REMEMBERED = 1024


class Departed:
    """A worker takes its card along, and its model must not turn unknown while it restarts."""

    def __init__(self) -> None:
        self._until = OrderedDict[tuple[str, str, Sequence[str], frozenset[str]], float]()
        self._seen: Snapshot | None = None

    def add(self, worker: Worker) -> None:
        names = worker.endpoint, worker.model, worker.aliases, worker.adapters
        self._until[names] = time.monotonic() + _REMEMBERED_FOR
        self._until.move_to_end(names)
        if len(self._until) > _MOST_REMEMBERED:
            self._until.popitem(last=False)

    def follow(self, snapshot: Snapshot) -> None:
        """Add the workers that have left since the last call."""
        older, self._seen = self._seen or snapshot, snapshot
        for worker in snapshot.changes_since(older).removed.values():
            self.add(worker)

    def names(self, scope: Scope = (), model: str | None = None) -> frozenset[str]:
        """All that the workers went by which were in the scope, and had the model if one is given."""
        now, found = time.monotonic(), set[str]()
        for (endpoint, name, aliases, adapters), until in self._until.items():
            if until > now and scope in scopes_of(f"{endpoint}/") and model in (None, name, *aliases, *adapters):
                found.update((name,), aliases, adapters)
        return frozenset(found)

    def model_of(self, name: object) -> str | None:
        """The model that last went by this name, alias or adapter."""
        now = time.monotonic()
        for (_, model, aliases, adapters), until in reversed(self._until.items()):
            if until > now and (name == model or name in aliases or name in adapters):
                return model
        return None

    def __contains__(self, name: object) -> bool:
        return self.model_of(name) is not None
