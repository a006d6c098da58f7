"""Finding the tickets that were dropped into a reference cycle."""

import asyncio
import gc
import time

from .worker_client import Binding

_INTERVAL = 0.1
# Collecting takes at most this part of the time.
_BUSY_FRACTION = 0.01


class Sweeper:
    """Runs the garbage collector when a ticket is still out after the task that last used it has ended.

    A cancelled response is kept by its exception's traceback, and an idle process might never collect it. A ticket
    that survives has been handed on, so it is suspected less and less often. Nothing is ever released on suspicion.
    """

    def __init__(self) -> None:
        self._suspicions: dict[Binding, int] = {}
        self._is_planned = False

    def watch(self, binding: Binding) -> None:
        binding.note_user()
        self._suspicions[binding] = 0
        if not self._is_planned:
            self._plan(_INTERVAL)

    def forget(self, binding: Binding) -> None:
        self._suspicions.pop(binding, None)

    def _plan(self, delay: float) -> None:
        self._is_planned = True
        asyncio.get_running_loop().call_later(delay, self._sweep)

    def _sweep(self) -> None:
        started, is_due = time.monotonic(), False
        for binding, count in self._suspicions.items():
            user = binding.user and binding.user()
            count = self._suspicions[binding] = 0 if user and not user.done() else count + 1
            is_due |= count > 1 and count.bit_count() == 1
        if is_due:
            gc.collect()
        self._is_planned = False
        if self._suspicions:
            self._plan(max(_INTERVAL, (time.monotonic() - started) / _BUSY_FRACTION))
