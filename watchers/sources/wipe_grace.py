"""When a new list may not be believed: an outage is not an empty fleet."""

from collections.abc import Set

import anyio

HOLD_SECONDS = 15.0
# After a further outage, time for the workers to reconnect too.
_AFTER_A_RELIST = 3.0


def looks_wiped(missing: int, known: int) -> bool:
    return 2 * missing > known


def hold_deadline(deadline: float, held_before: Set[str], held_now: Set[str]) -> float:
    """A link that keeps breaking doesn't start the wait again."""
    now = anyio.current_time()
    return max(deadline, now + _AFTER_A_RELIST) if held_now <= held_before else now + HOLD_SECONDS
