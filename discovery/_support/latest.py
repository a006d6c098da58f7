"""Waiting for a value to change."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Latest(Generic[T]):
    """One value that readers can wait on. A slow reader skips to the newest, and holds no queue."""

    __slots__ = ("_changed", "value")

    def __init__(self, value: T) -> None:
        self.value = value
        self._changed: asyncio.Event | None = None

    def set(self, value: T) -> None:
        self.value = value
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def changed(self) -> None:
        """Wait for the next `set`."""
        if self._changed is None:
            self._changed = asyncio.Event()
        await self._changed.wait()

    async def until(self, condition: Callable[[T], object]) -> T:
        while not condition(self.value):
            await self.changed()
        return self.value
