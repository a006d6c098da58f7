"""Which models are ready, at a cost that follows each change and not the fleet."""

from collections import defaultdict
from collections.abc import Hashable

from .entries import ModelKey, Verdict, Worker, as_worker, state_of
from .readiness import likeness, ready_models
from .snapshot import Snapshot


class ReadyModels:
    """It applies the rule to one worker of each likeness, and only when a model's likenesses have changed."""

    def __init__(self) -> None:
        self._alike = defaultdict[ModelKey, dict[Hashable, dict[str, Verdict]]](dict)
        self._ready: set[ModelKey] = set()
        self._unjudged: set[ModelKey] = set()

    def __contains__(self, model: ModelKey) -> bool:
        return model in self._ready

    def replace(self, old: Verdict | None, new: Verdict | None) -> None:
        before, after = _place(old), _place(new)
        if new and after:
            if after[1] not in self._alike[after[0]]:
                self._unjudged.add(after[0])
            self._alike[after[0]].setdefault(after[1], {})[new.name] = new
        if old and before and before != after:
            kinds = self._alike[before[0]]
            del kinds[before[1]][old.name]
            if not kinds[before[1]]:
                del kinds[before[1]]
                self._unjudged.add(before[0])

    def judge(self) -> set[ModelKey]:
        """Take the replacements into account. Gives the models that have become ready, or have ceased to be."""
        unjudged, self._unjudged = self._unjudged, set()
        samples = [next(iter(alike.values())) for model in unjudged for alike in self._alike[model].values()]
        flipped = (ready_models(Snapshot._of(0, samples)) if samples else set()) ^ (self._ready & unjudged)
        self._ready ^= flipped
        for model in unjudged:
            if not self._alike[model]:
                del self._alike[model]
        return flipped


def _place(verdict: Verdict | None) -> tuple[ModelKey, Hashable] | None:
    if verdict and (worker := as_worker(verdict)) and state_of(verdict) != "headless":
        return (worker.namespace, worker.model), (isinstance(verdict, Worker), likeness(worker))
    return None
