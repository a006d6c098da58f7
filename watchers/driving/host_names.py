"""The addresses of workers that have a host name."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import anyio

from rollbook.discovery._support.resolving import resolve
from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import Unreachable

from ..fleet.snapshot import Snapshot
from ..outputs.http_workers import is_ip, locate

_FRESH_FOR = 15.0
_PATIENCE = 2.0
_AT_ONCE = 32


class HostNames:
    """A proxy would refuse its whole file for one name that doesn't resolve, and would never look a name up again.

    A name is looked up when it is new, when its worker restarts, and every 15 s. It keeps its last address while
    look-ups fail. They hold a change up for at most 2 s, and the rest are made at the next call.
    """

    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}
        self._due: dict[tuple[str, str], float] = {}  # By host and incarnation.
        self._seen: Snapshot | None = None

    async def addresses(self, snapshot: Snapshot) -> dict[str, str]:
        if snapshot is not self._seen:
            self._seen, self._due = snapshot, {key: self._due.get(key, 0) for key in _named(snapshot)}
        now = time.monotonic()
        if due := sorted((key for key, when in self._due.items() if when <= now), key=self._due.__getitem__):
            with anyio.move_on_after(_PATIENCE):
                await gather([partial(self._look_up, iter(due))] * min(_AT_ONCE, len(due)))
        self._addresses = {host: self._addresses[host] for host, _ in self._due if host in self._addresses}
        return dict(self._addresses)

    async def _look_up(self, queue: Iterator[tuple[str, str]]) -> None:
        for key in queue:
            self._due[key], host = time.monotonic() + _FRESH_FOR, key[0]
            with suppress(Unreachable):
                found = {each.address.rpartition(":")[0] for each in await resolve(f"{host}:1", _PATIENCE)}
                if self._addresses.get(host) not in found:
                    self._addresses[host] = min(found)  # Digits sort before a bracket, so IPv4 comes first.


def _named(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    for worker in snapshot.workers._trie.values():
        if (location := locate(worker.url)) and not is_ip(location.host):
            yield location.host, worker.incarnation
