"""Waiting for a change, in ways that can't miss one.

There is no bare "wait for the next change": a waiter either names what it waits for, or keeps the version
that it last saw.
"""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Condition:
    """Wakes the tasks that wait on state which is held elsewhere. Call `notify` after changing that state."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()

    async def until(self, predicate: Callable[[], object]) -> None:
        while not predicate():
            waiter: asyncio.Future[None] = asyncio.Future()
            self._waiters[waiter] = None
            try:
                await waiter
            finally:
                self._waiters.pop(waiter, None)


class Latest(Generic[T]):
    """One value that readers can wait on. A slow reader skips to the newest, and holds no queue."""

    __slots__ = ("_changed", "_value", "_version")

    def __init__(self, value: T) -> None:
        self._value = value
        self._version = 0
        self._changed = Condition()

    @property
    def value(self) -> T:
        return self._value

    def set(self, value: T) -> None:
        self._value = value
        self._version += 1
        self._changed.notify()

    async def until(self, condition: Callable[[T], object]) -> T:
        """The first value, from the present one on, that meets the condition."""
        await self._changed.until(lambda: condition(self._value))
        return self._value

    def reader(self) -> "Reader[T]":
        """A reader that has seen the present value."""
        return Reader(self)


class Reader(Generic[T]):
    __slots__ = ("_latest", "_seen")

    def __init__(self, latest: Latest[T]) -> None:
        self._latest = latest
        self._seen = latest._version

    async def next(self) -> T:
        """The newest value, as soon as one has been set that this reader has not had."""
        await self._latest._changed.until(self._is_behind)
        self._seen = self._latest._version
        return self._latest._value

    def _is_behind(self) -> bool:
        return self._seen != self._latest._version
