"""Printing. Text from cards and engines passes through `plain`, so that it can't drive the terminal."""

import os
import sys
import time
from collections.abc import Iterable, Sequence

import msgspec
import typer

_COLOURS = {
    **dict.fromkeys(("ready", "ok"), "green"),
    **dict.fromkeys(("starting", "paused", "draining", "cordoned", "waiting", "incomplete", "warning"), "yellow"),
    **dict.fromkeys(("unhealthy", "gone", "invalid", "not ready", "error", "failed"), "red"),
}
# One long cell pushes only its own row.
_WIDEST_COLUMN = 70


def plain(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str = "") -> None:
    print(plain(text), flush=True)


def warn(text: str) -> None:
    print("rollbook:", plain(text), file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(document) + b"\n")
    sys.stdout.buffer.flush()


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Nothing is cut short, so that a name can always be copied."""
    lines = [[plain(str(cell)) or "-" for cell in row] for row in ([titles] if titles else []) + list(rows)]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*lines, strict=True)]
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")

    def show(cell: str, width: int, is_title: bool) -> str:
        padding = " " * (width - len(cell))
        if coloured and (is_title or cell in _COLOURS):
            cell = typer.style(cell, fg=_COLOURS.get(cell), bold=is_title)
        return cell + padding

    for number, line in enumerate(lines):
        cells = (show(cell, width, bool(titles) and not number) for cell, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())
    sys.stdout.flush()


def listed(texts: Iterable[str], most: int = 6) -> str:
    ordered = sorted(texts)
    return ",".join(ordered[:most]) + (f",+{len(ordered) - most} more" if len(ordered) > most else "")


def age(since: float | None) -> str:
    if since is None:
        return ""
    seconds = max(0, time.time() - since)
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds // 1:.0f}s"
