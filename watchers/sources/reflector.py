"""The one etcd watch of a connection, shared by every scope that is followed on it.

Each time the watch opens, every follower lists its scope. Nothing is resumed, so a compaction, a wipe
and a restore are all the same case as a first start.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from rollbook.discovery._support.tasks import background
from rollbook.discovery.errors import EtcdError
from rollbook.discovery.etcd import Etcd, Link
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.etcd.watching import follow
from rollbook.discovery.format.keys import Scope
from rollbook.discovery.registrar.worker_keys import keyspace

# With the ping's time-out, a frozen link is noticed within 4 s.
HEARTBEAT = 1.5
_LISTS_AT_ONCE = 8


class Follower(Protocol):
    async def follow(self, link: Link) -> None:
        """List, then keep current, until cancelled. Events are being delivered already."""

    def take(self, event: pb.Event) -> None: ...

    def commit(self, revision: int) -> None:
        """All events up to this revision have been taken."""

    def confirm(self, when: float) -> None: ...

    def interrupt(self, error: EtcdError) -> None: ...


class Reflector:
    def __init__(self, etcd: Etcd) -> None:
        self.list_slots = anyio.Semaphore(_LISTS_AT_ONCE)
        self._etcd = etcd
        self._keys = keyspace(etcd)
        self._followers: dict[Scope, Follower] = {}
        self._following: dict[Follower, anyio.CancelScope] = {}
        self._start: Callable[[Follower], None] | None = None
        self._error: EtcdError | None = None

    @contextmanager
    def feeding(self, scope: Scope, follower: Follower) -> Iterator[None]:
        self._followers[scope] = follower
        if self._start:
            self._start(follower)
        elif self._error:
            follower.interrupt(self._error)
        try:
            yield
        finally:
            if self._followers.get(scope) is follower:  # Its successor may be here already.
                del self._followers[scope]
            if following := self._following.pop(follower, None):
                following.cancel()

    async def run(self) -> None:
        await self._etcd.sustain(self._watch, self._interrupt)

    async def _watch(self, link: Link) -> None:
        async with background() as tasks:
            try:
                await follow(link, Span(*self._keys.everything), lambda: self._begin(link, tasks), self._deliver)
            finally:
                self._start = None

    def _begin(self, link: Link, tasks: TaskGroup) -> None:
        async def run(follower: Follower, scope: anyio.CancelScope) -> None:
            with scope:
                await follower.follow(link)

        def start(follower: Follower) -> None:
            self._following[follower] = anyio.CancelScope()
            tasks.start_soon(run, follower, self._following[follower])

        self._start, self._error = start, None
        tasks.start_soon(self._prove_alive, link)
        for follower in self._followers.values():
            start(follower)

    def _deliver(self, events: Sequence[pb.Event]) -> None:
        touched = set()
        for event in events:
            for scope in self._keys.scopes(event.kv.key):
                if follower := self._followers.get(scope):
                    follower.take(event)
                    touched.add(follower)
        for follower in touched:
            follower.commit(events[-1].kv.mod_revision)

    async def _prove_alive(self, link: Link) -> None:
        """Progress replies prove nothing: they can overtake events, and need no quorum."""
        while True:
            await anyio.sleep(HEARTBEAT)
            asked = time.time()
            await link.ping()
            for follower in self._followers.values():
                follower.confirm(asked)

    def _interrupt(self, error: EtcdError) -> None:
        self._error = error
        for follower in self._followers.values():
            follower.interrupt(error)
