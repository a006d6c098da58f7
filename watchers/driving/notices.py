"""Warnings about things that last."""

from collections.abc import Callable, Mapping

_MOST_AT_ONCE = 10


class Notices:
    """Each is told when it begins, and not again while it lasts."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._told: dict[str, set[str]] = {}

    def tell(self, topic: str, *lines: str) -> None:
        """All that now holds of the topic. An empty line is nothing."""
        new = sorted(set(lines) - self._told.get(topic, set()) - {""})
        self._told[topic] = set(lines)
        for line in new[:_MOST_AT_ONCE]:
            self._warn(line)
        if len(new) > _MOST_AT_ONCE:
            self._warn(f"and {len(new) - _MOST_AT_ONCE:,} more")

    def left_out(self, reasons: Mapping[str, str]) -> None:
        self.tell("left out", *(f"{name} is left out: {reason}" for name, reason in reasons.items()))
