"""Printing. Text from cards and engines passes through `plain`, so that it can't drive the terminal."""

import os
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec
import typer

from . import layout, streams

_COLOURS = {
    **dict.fromkeys(("ready", "ok"), "green"),
    **dict.fromkeys(("starting", "paused", "draining", "cordoned", "waiting", "incomplete", "warning"), "yellow"),
    **dict.fromkeys(("unhealthy", "gone", "invalid", "not ready", "error", "failed"), "red"),
}


def plain(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str = "") -> None:
    print_lines([text])


def print_lines(texts: Iterable[str], wide: bool = False) -> None:
    width = _width(wide)
    streams.write("".join(f"{line}\n" for text in texts for line in layout.wrapped(plain(text), width, " " * 4)))


def warn(text: str) -> None:
    lines = layout.wrapped(f"rollbook: {plain(text)}", _width() if sys.stderr.isatty() else None, " " * 4)
    with suppress(OSError):
        print(*lines, sep="\n", file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    streams.write(msgspec.json.encode(document) + b"\n")


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]], wide: bool = False) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")

    def paint(cell: str, is_title: bool) -> str:
        is_painted = coloured and (is_title or cell in _COLOURS)
        return typer.style(cell, fg=_COLOURS.get(cell), bold=is_title) if is_painted else cell

    cells = [[plain(str(cell)) for cell in row] for row in rows]
    streams.write("".join(f"{line}\n" for line in layout.table(titles, cells, _width(wide), paint)))


def _width(wide: bool = False) -> int | None:
    """A program that reads a pipe gets each row on one line, unless COLUMNS is set."""
    is_limited = not wide and (sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdecimal())
    return shutil.get_terminal_size().columns if is_limited else None


def date(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def listed(texts: Iterable[str], most: int | None = 6) -> str:
    ordered = sorted(texts)
    return ",".join(ordered[:most]) + (f",+{len(ordered) - most} more" if most and len(ordered) > most else "")


def age(since: float | None) -> str:
    if since is None:
        return ""
    seconds = max(0, time.time() - since)
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds // 1:.0f}s"
