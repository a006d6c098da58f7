"""When a new list may not be believed: an outage is not an empty fleet."""

HOLD_SECONDS = 15.0


def looks_wiped(missing: int, known: int) -> bool:
    return 2 * missing > known
