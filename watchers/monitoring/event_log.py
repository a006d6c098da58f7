"""The latest events, to query and to follow."""

import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from itertools import islice

from msgspec.structs import replace

from rollbook.discovery._support.latest import Condition

from .events import Event, EventQuery

MOST_EVENTS = 20_000
_LONGEST_TEXT = 1024
_TEXTS = "message", "worker", "url", "namespace", "model", "by"
EVERYTHING = EventQuery()


class EventLog:
    """Keeps the latest events in order, each with a number.

    No answer is silently short. Where events that it could have held were dropped, or came before the log began,
    it has a `gap` in their place. Use it from the event loop only.
    """

    def __init__(self, most: int = MOST_EVENTS) -> None:
        self.id = secrets.token_hex(8)
        """Numbers mean something only within one log."""
        self.open_gap: Event | None = None
        """Set by the writer while it sees nothing. A query for a later time has it too."""
        self.end = 0
        """The number of the newest event."""
        self._events: deque[Event] = deque(maxlen=most)
        self._grown = Condition()

    def add(self, events: Iterable[Event], revision: int) -> list[Event]:
        """Gives them as they are kept: with a number and a time, and with long texts cut."""
        now, kept = round(time.time(), 3), []
        for event in events:
            self.end += 1
            cut = {
                name: text[:_LONGEST_TEXT] + "…" for name in _TEXTS if len(text := getattr(event, name)) > _LONGEST_TEXT
            }
            kept.append(replace(event, number=self.end, time=event.time or now, revision=revision, **cut))
        self._events.extend(kept)
        self._grown.notify()
        return kept

    def query(self, query: EventQuery = EVERYTHING, *, last: int | None = None, after: int = 0) -> list[Event]:
        """The `last` events that match and are numbered above `after`, oldest first."""
        newest_first = islice(reversed(self._events), max(0, self.end - after))
        found = list(islice(filter(query.matches, newest_first), last))
        if self.open_gap and after < self.open_gap.number and self.open_gap.time < query.since:
            found.append(self.open_gap)
        dropped = self.end - len(self._events)
        if after < dropped and len(found) != last and query.since <= (oldest := self._events[0]).time:
            message = f"{dropped - after:,} events before this were dropped; the log keeps {len(self._events):,}"
            found.append(
                Event(number=dropped, time=oldest.time, revision=oldest.revision, kind="gap", message=message, began=0)
            )
        return found[::-1]

    async def follow(self, query: EventQuery = EVERYTHING, *, after: int) -> AsyncIterator[list[Event]]:
        """Each batch of matching events above `after`, such as `end` at a query. A follower holds no queue."""
        while True:
            await self.grown(after)
            found, after = self.query(query, after=after), self.end
            if found:
                yield found

    async def grown(self, after: int) -> None:
        await self._grown.until(lambda: self.end > after)
