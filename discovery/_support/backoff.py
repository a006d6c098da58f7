"""Pauses between retries."""

import random

import anyio


class Backoff:
    """Growing pauses, jittered so that a fleet doesn't return all at once."""

    def __init__(self, first: float = 0.05, longest: float = 1.0) -> None:
        self._first = self._next = first
        self._longest = longest

    def reset(self) -> None:
        self._next = self._first

    async def pause(self) -> None:
        await anyio.sleep(self._next * random.uniform(0.5, 1))
        self._next = min(self._next * 2, self._longest)
