"""What a caller asks of a pick."""

from collections.abc import Callable
from typing import Literal, get_args

from msgspec import Struct

from rollbook.discovery.errors import InvalidInput

from ...fleet.entries import Worker
from ...fleet.selector import Selector

Strategy = Literal["least_in_flight", "round_robin", "random"]
Key = str | bytes

STRATEGIES = get_args(Strategy)


class Request(Struct, eq=False):
    where: Selector
    strategy: Strategy
    key: Key | None = None
    affinity: Key | None = None
    timeout: float | None = None
    waits_for_unknown_model: bool = False
    accepts: Callable[[Worker], bool] | None = None
    """A condition that no selector can state."""
    tried: frozenset[str] = frozenset()
    """Workers that failed it, and that it takes only if there is no other."""
    lot: float | None = None
    """Decides its split. It is drawn once, so that waiting for room doesn't move traffic between splits."""
    needs_room_in: object = None
    """After a pick that found no room: the split or the worker that was full."""


def not_a_strategy(given: object) -> InvalidInput:
    return InvalidInput(f"the strategy {given!r} is not one of {', '.join(STRATEGIES)}")
