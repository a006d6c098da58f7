"""The addresses of the workers' host names, kept current."""

import random
from collections.abc import Callable, Iterable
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
        self._tasks, self._timing, self.addresses, self._wake = tasks, timing, addresses, wake
        self._following: dict[str, anyio.CancelScope] = {}
        self._untried: set[str] = set()
        self._slots = anyio.Semaphore(_MOST_AT_ONCE)
        self._progress = Condition()

    @property
    def cannot_resolve(self) -> bool:
        """There are names, and none of them has an address, as in an outage of DNS."""
        return bool(self._following) and not any(self.addresses.values())

    def __contains__(self, host: str) -> bool:
        return host in self._following

    def look_up(self, hosts: Iterable[str]) -> None:
        """At once, and from then on."""
        for host in hosts:
            if host in self._following:
                self._following[host].cancel()
            self._following[host] = anyio.CancelScope()
            self._untried.add(host)
            self._tasks.start_soon(self._keep_current, host, self._following[host])

    def forget(self, hosts: Iterable[str]) -> None:
        for host in filter(self.__contains__, hosts):
            self._following.pop(host).cancel()
            self._untried.discard(host)
            self.addresses.pop(host, None)

    async def until_tried(self) -> None:
        await self._progress.until(lambda: not self._untried)

    async def _keep_current(self, host: str, scope: anyio.CancelScope) -> None:
        with scope:
            while True:
                found = await self._ask(host) or self.addresses.get(host, [])
                if scope.cancel_called:
                    return
                self._untried.discard(host)
                self._progress.notify()
                if found != self.addresses.get(host):
                    self.addresses[host] = found
                    self.changed.add(host)
                    self._wake()
                pause = _REFRESH if found else self._timing.longest_backoff
                pause = max(pause, len(self._following) / _MOST_REFRESHES_PER_SECOND)
                await anyio.sleep(pause * random.uniform(0.5, 1))

    async def _ask(self, host: str) -> list[str]:
        """In an order that is the same each time, with IPv4 first."""
        async with self._slots:
            with suppress(Unreachable):
                servers = await resolve(f"{host}:0", self._timing.call_timeout)
                return sorted(each.address.rpartition(":")[0] for each in servers)[:_MOST_ADDRESSES]
        return []
