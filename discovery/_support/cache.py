"""A cache of what is parsed from bytes."""

import random
import threading
from collections.abc import Callable
from typing import TypeVar

V = TypeVar("V")

# So that very short keys can't make the entries many.
_OVERHEAD = 256


class ParseCache(dict[bytes, V]):
    """`cache[data]` is `parse(data)`. It keeps results for up to `limit` bytes of data.

    It forgets at random. Readers walk a whole fleet again and again, and forgetting the least recently
    used would then miss every time, as soon as the fleet is one card larger than the cache.
    """

    def __init__(self, parse: Callable[[bytes], V], limit: int) -> None:
        self._parse = parse
        self._room = limit
        self._keys: list[bytes] = []
        self._random = random.Random(0).random
        self._lock = threading.Lock()  # Snapshots are shared between threads.

    def __missing__(self, data: bytes) -> V:
        value = self._parse(data)
        with self._lock:
            if data not in self:
                self[data] = value
                keys = self._keys
                keys.append(data)
                self._room -= len(data) + _OVERHEAD
                while self._room < 0:
                    place = int(self._random() * len(keys))
                    self._room += len(keys[place]) + _OVERHEAD
                    del self[keys[place]]
                    keys[place] = keys[-1]
                    keys.pop()
        return value
