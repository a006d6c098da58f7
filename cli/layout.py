"""Fitting text and tables into a width. Nothing is cut short, and no name is broken, so that it can be copied."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

GAP = "  "
EMPTY = "-"
# One long cell pushes or folds only its own row.
_WIDEST_COLUMN = 70
_ROOM_FOR_A_STATE = 24
_NARROWEST_TEXT = 36

Painter = Callable[[str, bool], str]
"""Gives a cell its colour. The flag marks a title."""


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else not unicodedata.combining(each) for each in text)


def wrapped(text: str, width: int | None, indent: str = "", start: int = 0) -> list[str]:
    """Broken after spaces and commas. The first line begins at the column `start`, and the others with `indent`."""
    if width is None or start + width_of(text) <= width:
        return [text]
    lines, used = [""], start
    for word in re.findall(r" *(?:[^ ,]|,(?=\d{3}\b))+,?| *,", text):
        if lines[-1] and used + width_of(word) > width:
            lines.append("")
            word, used = indent + word.lstrip(), 0
        lines[-1] += word
        used += width_of(word)
    return lines


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], width: int | None, paint: Painter) -> Iterator[str]:
    """Where the width is short, the last column wraps, or else the last columns go on lines below their row."""
    if width and titles and _total(_widths([titles, *rows])) > width:
        used = [number for number in range(len(titles)) if any(row[number] for row in rows)]
        titles, rows = [titles[each] for each in used], [[row[each] for each in used] for row in rows]
    lines = [titles, *rows] if titles else rows
    widths = _widths(lines)
    longest = math.inf if width is None or _total(widths) <= width else max(width - _ROOM_FOR_A_STATE, width // 2)
    widths = _widths([[*(cell * (width_of(cell) <= longest) for cell in line[:-1]), line[-1]] for line in lines])
    columns = _columns_that_fit(widths, width)
    for number, line in enumerate(lines):
        kept = next((max(1, at) for at in range(min(columns, len(line) - 1)) if width_of(line[at]) > longest), columns)
        is_title = bool(titles) and not number
        *cells, last = (cell or EMPTY for cell in line[:kept])
        padded = (
            paint(cell, is_title) + " " * (most - width_of(cell)) for cell, most in zip(cells, widths, strict=False)
        )
        start = _total([*widths[: kept - 1], 0])
        first, *others = wrapped(last, width, " " * start, start)
        yield GAP.join((*padded, paint(first, is_title))).rstrip()
        yield from others
        named = (
            f"{titles[at].lower()}: {line[at]}" if titles else line[at] for at in range(kept, len(line)) if line[at]
        )
        if not is_title and (rest := "; ".join(named)):
            yield from wrapped(GAP + rest, width, GAP * 2)


def _widths(lines: Sequence[Sequence[str]]) -> list[int]:
    return [min(_WIDEST_COLUMN, max(1, *map(width_of, column))) for column in zip(*lines, strict=True)]


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)


def _columns_that_fit(widths: Sequence[int], width: int | None) -> int:
    if width is None or _total([*widths[:-1], *(min(each, _NARROWEST_TEXT) for each in widths[-1:])]) <= width:
        return len(widths)
    return next((count for count in range(len(widths) - 1, 1, -1) if _total(widths[:count]) <= width), 1)
