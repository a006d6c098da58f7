"""What happened to a fleet, as one record each, and how to ask for some of them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from msgspec import Struct

from rollbook.discovery.format.keys import Scope, scopes_of

from ..fleet.lookup import WorkerPattern

EventKind = Literal[
    "join",
    "state",
    "crash",  # Its engine ended unasked.
    "stop",  # It signed off.
    "lost",  # Its lease ended, and it never signed off.
    "left",  # It went, and there is no telling which of the two it was.
    "cordon",
    "uncordon",
    "taint",
    "weight",
    "drain",
    "manifest",
    "model",
    "alarm",
    "gap",
]
ENDS = "crash", "stop", "lost", "left"


class Event(Struct, frozen=True, kw_only=True, gc=False):
    number: int = 0
    """Its place in one server's log, from 1."""
    time: float = 0
    """When the server saw it, in seconds since 1970."""
    revision: int = 0
    kind: EventKind
    message: str
    worker: str = ""
    """Empty for an event of a whole model, and for a gap."""
    url: str = ""
    namespace: str = ""
    model: str = ""
    role: str = ""
    state: str = ""
    """The worker's, afterwards. Empty once nothing of it is stored."""
    by: str = ""
    """Who set the mark."""
    exit_status: int | None = None
    alarm: str = ""
    began: float | None = None
    """For the end of a gap: its start, or 0 if it reaches back for ever."""

    @property
    def is_trouble(self) -> bool:
        return self.kind in ("crash", "lost", "alarm", "gap") or (self.kind, self.state) == ("state", "unhealthy")


def count_falls(events: Iterable[Event]) -> Counter[tuple[str, str, str]]:
    """How often each worker, with its namespace and model, has failed. One that hangs and then crashes fell once."""
    falls, hanging = Counter[tuple[str, str, str]](), set[str]()
    for each in events:
        if each.is_trouble and each.kind not in ("alarm", "gap") and each.worker not in hanging:
            falls[each.worker, each.namespace, each.model] += 1
        if (each.kind, each.state) == ("state", "unhealthy"):
            hanging.add(each.worker)
        elif each.kind in ("crash", "join") or (each.kind == "state" and each.state != "gone"):
            hanging.discard(each.worker)
    return falls


@dataclass(frozen=True, kw_only=True)
class EventQuery:
    """Every condition that is given must hold. A gap concerns every worker and model."""

    scope: Scope = ()
    worker: str = ""
    """A name, an id or a URL."""
    model: str = ""
    since: float = 0
    until: float = 0
    """0 for no end."""

    @cached_property
    def _is_worker(self) -> Callable[[str, str], bool]:
        return lru_cache(maxsize=4096)(WorkerPattern(self.worker).fits)

    def matches(self, event: Event) -> bool:
        if event.time < self.since or 0 < self.until < (event.time if event.began is None else event.began):
            return False
        return event.kind == "gap" or (
            self.model in ("", event.model)
            and (not self.worker or self._is_worker(event.worker, event.url))
            and (not self.scope or self._is_in_scope(event))
        )

    def _is_in_scope(self, event: Event) -> bool:
        return self.scope in scopes_of(event.worker) if "/" in event.worker else self.scope[0] == event.namespace
