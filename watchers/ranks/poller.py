"""Serving a rank's sockets on its event loop."""

import asyncio
import math
import socket
import threading
from collections.abc import Callable

Predicate = Callable[[], object]


class Poller:
    """Runs the callbacks of ready sockets, and wakes the tasks that wait for what the callbacks change.

    A task is woken only when its predicate holds, so a leader that needs every reader's answer runs once, not once
    for each. `lock` guards all that the callbacks touch, and matters only to a `SharedPoller`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[asyncio.Future[None], tuple[Predicate, float]] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    def watch(self, sock: socket.socket, read: Callable[[], None], write: Callable[[], None] | None) -> None:
        """Replaces the socket's callbacks, if it has some."""
        self._loop.add_reader(sock.fileno(), self._run, read)
        if write:
            self._loop.add_writer(sock.fileno(), self._run, write)
        else:
            self._loop.remove_writer(sock.fileno())

    def forget(self, sock: socket.socket) -> None:
        self._loop.remove_reader(sock.fileno())
        self._loop.remove_writer(sock.fileno())

    def notify(self) -> None:
        """Call it under the lock, after a change that no callback made."""
        self._wake_tasks()

    async def until(self, predicate: Predicate, timeout: float) -> None:
        """Returns when the predicate holds, or the time is up. The caller checks which."""
        deadline = self._loop.time() + timeout
        while True:
            # Entered before the first look, so that a change by another thread can't fall between the two.
            self._tasks[woken := self._loop.create_future()] = predicate, deadline
            try:
                if predicate():
                    return
                self._set_alarm(deadline)
                await woken
            finally:
                del self._tasks[woken]
            if predicate() or self._loop.time() >= deadline:
                return

    def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    def _run(self, callback: Callable[[], None]) -> None:
        callback()
        self._wake_tasks()

    def _wake_tasks(self, now: float = -math.inf) -> None:
        for woken, (predicate, deadline) in self._tasks.items():
            if not woken.done() and (deadline <= now or predicate()):
                woken.set_result(None)

    def _set_alarm(self, deadline: float) -> None:
        """One timer serves all waits, and outlives them: a timer for each would slow every message."""
        if deadline < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm, self._alarm_at = self._loop.call_at(deadline, self._ring_alarm), deadline

    def _ring_alarm(self) -> None:
        self._alarm_at = math.inf
        self._wake_tasks(self._loop.time())
        for woken, (_, deadline) in self._tasks.items():
            if not woken.done():
                self._set_alarm(deadline)
