"""The models that have been seen, and since when each of their roles is served or not."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

from ..fleet.entries import Duty, Verdict, Worker, duty_of, since, state_of
from ..fleet.model_reports import Cause, Memory
from ..fleet.snapshot import Snapshot

REMEMBERED_FOR = 86400
_MOST_ABSENT = 1000


class ModelMemory:
    """Remembers each role of a model until a day after anything was last stored of it, or until it is forgotten.

    A change costs the same however many workers there are. `recall` may be called from any thread.
    """

    def __init__(self, first: Snapshot) -> None:
        self._stored, self._routable = Counter[Duty](), Counter[Duty]()
        self._absent: OrderedDict[Duty, float] = OrderedDict()  # Since when, oldest first.
        times: dict[tuple[Duty, bool], list[float]] = {}
        for verdict in first.verdicts():
            if (duty := self._count(verdict, 1)) and (when := since(verdict)):
                times.setdefault((duty, isinstance(verdict, Worker)), []).append(when)
        self._memories = {
            duty: Memory(True, min(times.get((duty, True), ()), default=None))
            if self._routable[duty]
            else Memory(False, max(times.get((duty, False), ()), default=None))
            for duty in self._stored
        }

    def recall(self, now: float) -> dict[Duty, Memory]:
        absent = dict(self._absent)
        return {
            duty: each for duty, each in self._memories.copy().items() if absent.get(duty, now) > now - REMEMBERED_FOR
        }

    def advance(self, changes: Iterable[tuple[Verdict | None, Verdict | None]], now: float) -> list[Duty]:
        """Takes each worker as it was and is. Gives the roles that have got their first routable worker."""
        touched = {duty: None for pair in changes for duty in map(self._count, pair, (-1, 1)) if duty}
        served = [duty for duty in touched if self._review(duty, now)]
        while self._absent and (
            len(self._absent) > _MOST_ABSENT or next(iter(self._absent.values())) <= now - REMEMBERED_FOR
        ):
            del self._memories[self._absent.popitem(last=False)[0]]
        return served

    def blame(self, duty: Duty, cause: Cause) -> None:
        if duty in self._memories:
            self._memories[duty] = self._memories[duty]._replace(cause=cause)

    def absent(self) -> Iterator[Duty]:
        """What is only remembered."""
        return iter(list(self._absent))

    def forget(self, duty: Duty) -> None:
        del self._absent[duty], self._memories[duty]

    def _count(self, verdict: Verdict | None, step: int) -> Duty | None:
        if duty := verdict and state_of(verdict) != "headless" and duty_of(verdict):
            self._stored[duty] += step
            self._routable[duty] += step * isinstance(verdict, Worker)
        return duty or None

    def _review(self, duty: Duty, now: float) -> bool:
        is_served, known = self._routable[duty] > 0, self._memories.get(duty)
        if has_turned := known is None or known.is_served != is_served:
            self._memories[duty] = Memory(is_served, now, None if is_served or known is None else known.cause)
        self._absent.pop(duty, None)
        if not self._stored[duty]:
            del self._stored[duty], self._routable[duty]
            self._absent[duty] = now
        return has_turned and is_served
