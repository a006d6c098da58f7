"""The one etcd watch of a connection."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from rollbook.discovery._support.tasks import background
from rollbook.discovery.errors import Compacted, EtcdError, Unreachable
from rollbook.discovery.etcd import Etcd, Link
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.etcd.watching import follow
from rollbook.discovery.format.keys import Scope
from rollbook.discovery.registrar.worker_keys import keyspace

_LISTS_AT_ONCE = 8
# Between two looks at a backlog that is draining.
_PAUSE = 0.05


class Follower(Protocol):
    async def follow(self, link: Link) -> None:
        """List, then keep current, until cancelled. The watch may not have `opened` yet."""

    def take(self, event: pb.Event) -> None: ...

    def commit(self, revision: int) -> None:
        """All events up to this revision have been taken."""

    def confirm(self, when: float) -> None:
        """All events up to this time of the monotonic clock have been taken."""

    def interrupt(self, error: EtcdError) -> None: ...


class Reflector:
    """Hands the events of one watch to every scope that is followed, and proves that they are current.

    Each time the watch opens, every follower lists its scope. Nothing is resumed, so a compaction, a wipe
    and a restore are all the same case as a first start.
    """

    def __init__(self, etcd: Etcd) -> None:
        self.revision = 0
        """Of the last event on the present watch."""
        self.head, self.confirmed = 0, -math.inf
        """etcd's revision at the last confirmation, and the monotonic time of that."""
        self.opened = asyncio.Event()
        """Set once etcd has confirmed the present watch. A list that is asked for after that leaves no gap."""
        self._opened_at = 0
        self._confirmation_wanted = asyncio.Event()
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

    def confirm_soon(self) -> None:
        self._confirmation_wanted.set()

    async def vet_early_list(self, revision: int) -> None:
        """One that was asked for sooner saves a round trip, but counts only if nothing was written in between."""
        await self.opened.wait()
        if revision != self._opened_at:
            raise Compacted(f"the list is of revision {revision}, and the watch starts after {self._opened_at}")

    async def run(self) -> None:
        await self._etcd.sustain(self._watch, self._interrupt)

    async def _watch(self, link: Link) -> None:
        async with background() as tasks:
            try:
                self._begin(link, tasks)
                await follow(link, Span(*self._keys.everything), self._open, self._deliver)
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
        self.opened, self.revision, self.head = asyncio.Event(), 0, 0
        tasks.start_soon(self._keep_confirming, link)
        for follower in self._followers.values():
            start(follower)

    def _open(self, revision: int) -> None:
        self._opened_at = revision
        self.opened.set()

    def _deliver(self, events: Sequence[pb.Event]) -> None:
        touched = set()
        for event in events:
            key = (kv := event.kv).key
            for scope in self._keys.scopes(key) or self._scopes_with_manifest(key):
                if follower := self._followers.get(scope):
                    follower.take(event)
                    touched.add(follower)
        self.revision = kv.mod_revision
        for follower in touched:
            follower.commit(self.revision)

    def _scopes_with_manifest(self, key: bytes) -> list[Scope]:
        namespace = self._keys.manifests_namespace(key)
        return [] if namespace is None else [each for each in self._followers if each[:1] in ((), (namespace,))]

    async def _keep_confirming(self, link: Link) -> None:
        """By a linearizable read. Progress replies prove nothing: they can overtake events, and need no quorum."""
        await self.opened.wait()
        while True:
            with anyio.move_on_after(self._etcd.timing.heartbeat):
                await self._confirmation_wanted.wait()
            self._confirmation_wanted.clear()
            asked, known = time.monotonic(), max(self.head, self.revision)
            head = await link.revision(self._keys.everything[0])
            if head < known:  # Behind a proxy, etcd can be wiped while the watch stays open.
                raise Unreachable(f"etcd at {link.address} has gone back from revision {known} to {head}")
            await self._wait_out_the_backlog(link, head)
            self.head, self.confirmed = head, asked
            for follower in self._followers.values():
                follower.confirm(asked)

    async def _wait_out_the_backlog(self, link: Link, head: int) -> None:
        """Until the events reach the head. It may be another key's, so a round trip with no event will also do."""
        while (seen := self.revision) < head != self.head:
            await link.ping()
            if self.revision == seen:
                return
            await anyio.sleep(_PAUSE)

    def _interrupt(self, error: EtcdError) -> None:
        self._error = error
        for follower in self._followers.values():
            follower.interrupt(error)
