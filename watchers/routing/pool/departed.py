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

    def __contains__(self, name: object) -> bool:
        now = time.monotonic()
        return any(
            until > now and (name == model or name in aliases or name in adapters)
            for (model, aliases, adapters), until in self._until.items()
        )
