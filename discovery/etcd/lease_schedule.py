"""When each lease is next renewed."""

import asyncio
import heapq
import math
from collections.abc import Iterable

from .._support.telemetry import log

_MOST_AT_ONCE = 200
# Leases that fall due this soon after another are renewed with it, and from then on share its wake-ups.
_SLACK = 0.25


class LeaseSchedule:
    """Lease ids by their due times, on the event loop's clock. Its one reader is woken only when a lease is due."""

    def __init__(self, planned: Iterable[tuple[float, int]] = ()) -> None:
        self._heap = sorted(planned)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at = math.inf
        self._woken = asyncio.Event()

    def add(self, due: float, lease_id: int) -> None:
        heapq.heappush(self._heap, (due, lease_id))
        self._wake_by(due)

    async def take_due(self) -> list[int]:
        """Wait for a lease to fall due, and take it off the schedule with those that follow it closely."""
        heap = self._heap
        if not heap or heap[0][0] > self._loop.time():
            self._woken.clear()
            self._wake_by(heap[0][0] if heap else math.inf)
            await self._woken.wait()
            if heap and (overslept := self._loop.time() - heap[0][0]) > 1:
                log.warning("lease renewal is %.1f s late: the event loop was blocked or the process paused", overslept)
        horizon = self._loop.time() + _SLACK
        due: list[int] = []
        while heap and heap[0][0] <= horizon and len(due) < _MOST_AT_ONCE:
            due.append(heapq.heappop(heap)[1])
        return due

    def _wake_by(self, when: float) -> None:
        if when < self._wake_at:
            if self._timer:
                self._timer.cancel()
            self._wake_at, self._timer = when, self._loop.call_at(when, self._wake)

    def _wake(self) -> None:
        self._wake_at, self._timer = math.inf, None
        self._woken.set()
