"""Parts of messages."""

from collections.abc import Sequence


def first_few(texts: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """Such as `a, b and 3 more`."""
    more = len(texts) - most
    return separator.join(texts[:most]) + (f" and {more:,} more" if more > 0 else "")
