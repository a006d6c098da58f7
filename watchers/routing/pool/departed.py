"""The models whose workers have left lately."""

import time
from collections import OrderedDict
from collections.abc import Sequence

from ...fleet.entries import Worker

_REMEMBERED_FOR = 3600.0
_MOST_REMEMBERED = 1024


class Departed:
    """A worker takes its card along, and its model must not turn unknown while it restarts."""

    def __init__(self) -> None:
        self._until = OrderedDict[tuple[str, Sequence[str], frozenset[str]], float]()

    def add(self, worker: Worker) -> None:
        self._until[names := (worker.model, worker.aliases, worker.adapters)] = time.monotonic() + _REMEMBERED_FOR
        self._until.move_to_end(names)
        if len(self._until) > _MOST_REMEMBERED:
            self._until.popitem(last=False)

    def model_of(self, name: object) -> str | None:
        """The model that last went by this name, alias or adapter."""
        now = time.monotonic()
        for (model, aliases, adapters), until in reversed(self._until.items()):
            if until > now and (name == model or name in aliases or name in adapters):
                return model
        return None

    def __contains__(self, name: object) -> bool:
        return self.model_of(name) is not None
