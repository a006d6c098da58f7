"""Taking turns in given proportions."""

import random
from bisect import bisect
from collections.abc import Iterable
from itertools import accumulate
from typing import Generic, TypeVar

T = TypeVar("T")

_GOLDEN_STEP = (5**0.5 - 1) / 2


class Spinner:
    """Lots from 0 to 1. Steps of the golden ratio fill every stretch evenly, over any run of turns."""

    __slots__ = ("_lot",)

    def __init__(self) -> None:
        self._lot = random.random()

    def spin(self) -> float:
        self._lot = lot = (self._lot + _GOLDEN_STEP) % 1
        return lot


class Wheel(Generic[T]):
    """Each choice has a stretch of the lots from 0 to 1, as long as its part of the amounts."""

    __slots__ = ("_ends", "choices", "only")

    def __init__(self, choices: Iterable[T], amounts: Iterable[float]) -> None:
        self.choices = list(choices)
        self.only = self.choices[0] if len(self.choices) == 1 else None
        *ends, total = accumulate(amounts)
        self._ends = [end / total for end in ends]

    def at(self, lot: float) -> T:
        return self.choices[bisect(self._ends, lot)]
