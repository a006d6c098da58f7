"""For routers that send any request to any of their workers."""

from collections.abc import Iterable

from rollbook.discovery.errors import InvalidInput

from ..fleet.entries import Worker, as_worker
from ..fleet.shares import shares
from ..fleet.snapshot import Snapshot


class OneModel:
    """The model that such a router is for: the one that the selector names, or else the only one at first sight.

    It never changes. A model that comes later is left out, so that the first one's requests never reach it.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self._is_selected = name is not None

    def due(self, snapshot: Snapshot, workers: Iterable[Worker], left_out: dict[str, str]) -> dict[str, float]:
        """The shares of those workers that serve it and are due any traffic. Raises if it can't tell the model."""
        if self.name is None:
            names = sorted({worker.model for each in snapshot.verdicts() if (worker := as_worker(each))})
            if len(names) > 1:
                raise InvalidInput(
                    f"the router would send one model's requests to another's workers: there are {names[0]!r} and"
                    f" {names[1]!r}; run a router for each model, and choose it by a scope or --where model=NAME"
                )
            self.name = next(iter(names), None)
        serving = []
        for worker in workers:
            if self._is_selected or worker.model == self.name:
                serving.append(worker)
            else:
                left_out[worker.name] = f"it serves {worker.model!r}, and the router is for {self.name!r}"
        return {name: share for name, share in shares(snapshot, serving, self.name).items() if share}
