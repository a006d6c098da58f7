"""The addresses of the workers' host names, kept current."""

import random
from collections.abc import Callable, Set
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from rollbook.discovery._support.latest import Condition
from rollbook.discovery._support.resolving import resolve
from rollbook.discovery._support.timing import Timing
from rollbook.discovery.errors import Unreachable

_REFRESH = 30.0
_MOST_REFRESHES_PER_SECOND = 100
_MOST_AT_ONCE = 32
_MOST_ADDRESSES = 4


class Hosts:
    """A name that stops resolving keeps its last addresses. One that never has resolved has an empty list."""

    def __init__(
        self, tasks: TaskGroup, timing: Timing, addresses: dict[str, list[str]], wake: Callable[[], None]
    ) -> None:
        self.changed: set[str] = set()
        """The caller clears it."""
        self._tasks, self._timing, self._addresses, self._wake = tasks, timing, addresses, wake
        self._following: dict[str, anyio.CancelScope] = {}
        self._slots = anyio.Semaphore(_MOST_AT_ONCE)
        self._progress = Condition()

    def follow(self, wanted: Set[str], among: Set[str]) -> bool:
        """Start or stop on each name `among` these, by whether it is wanted. Tells whether any was new."""
        new = [host for host in among if host in wanted and host not in self._following]
        for host in new:
            self._following[host] = anyio.CancelScope()
            self._tasks.start_soon(self._keep_current, host, self._following[host])
        for host in among:
            if host not in wanted and host in self._following:
                self._following.pop(host).cancel()
                self._addresses.pop(host, None)
        return bool(new)

    async def until_tried(self) -> None:
        await self._progress.until(lambda: len(self._addresses) == len(self._following))

    async def _keep_current(self, host: str, scope: anyio.CancelScope) -> None:
        with scope:
            while True:
                found = await self._look_up(host) or self._addresses.get(host, [])
                if found != self._addresses.get(host) and not scope.cancel_called:
                    self._addresses[host] = found
                    self.changed.add(host)
                    self._progress.notify()
                    self._wake()
                pause = _REFRESH if found else self._timing.longest_backoff
                pause = max(pause, len(self._following) / _MOST_REFRESHES_PER_SECOND)
                await anyio.sleep(pause * random.uniform(0.5, 1))

    async def _look_up(self, host: str) -> list[str]:
        """In an order that is the same each time, with IPv4 first."""
        async with self._slots:
            with suppress(Unreachable):
                servers = await resolve(f"{host}:0", self._timing.call_timeout)
                return sorted(each.address.rpartition(":")[0] for each in servers)[:_MOST_ADDRESSES]
        return []
