"""Telling a user of all the mistakes in a file at once, each with its place."""

from collections.abc import Iterable
from typing import NamedTuple

from ..errors import InvalidInput

MOST_MISTAKES = 50

Place = tuple[str | int, ...]
"""The field names and list indexes that lead to a value."""


class Mistake(NamedTuple):
    place: Place
    message: str

    def __str__(self) -> str:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in self.place)
        return f"{path.removeprefix('.')}: {self.message}" if path else self.message


class Mistakes(InvalidInput):
    """Its message has one line for each mistake."""

    def __init__(self, *lines: str) -> None:
        super().__init__(*lines)
        self.lines = lines

    def __str__(self) -> str:
        return "\n".join(self.lines)


def refuse(mistakes: Iterable[Mistake], source: object = "") -> None:
    """Raises `Mistakes` if there are any. `source` is the file, to start each line with."""
    lines = [f"{source}: {mistake}" if source else str(mistake) for mistake in dict.fromkeys(mistakes)]
    if len(lines) > MOST_MISTAKES:
        lines[MOST_MISTAKES:] = [f"there are more mistakes than these {MOST_MISTAKES}"]
    if lines:
        raise Mistakes(*lines)
