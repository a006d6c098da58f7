"""The frontends that a server speaks for."""

import asyncio
import heapq
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
from msgspec.structs import replace

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.discovery.errors import RollbookError
from rollbook.discovery.etcd import Etcd, Link, Settings, ops
from rollbook.discovery.format.frontends import Frontend, FrontendRecord, bounded
from rollbook.discovery.format.records import FORMAT, own_record
from rollbook.discovery.frontends.announcer import Announcer, announced
from rollbook.discovery.registrar.worker_keys import keyspace

from ..announcing import this_process

_MOST_LISTED = 100
_MOST_USED_CHARACTERS = 200_000


class Clients:
    """The server's one record in etcd: itself, its gRPC subscribers and xDS clients, and the proxies that poll it.

    A client's `applied` is stored as at most the last roll call, so that only a roll call makes the record change.
    One that falls silent stays listed for a lease's time, as it would if it had a lease of its own.
    """

    def __init__(self, settings: Settings) -> None:
        self._me = this_process("serve")
        self._ttl = settings.lease_ttl
        self._numbers = itertools.count(1)
        self._listed: dict[str, Frontend] = {}
        self._subscribers: dict[str, str] = {}  # The connection of each plain subscriber.
        self._reporting = Counter[str]()  # By connection. Its reports speak for its subscribers.
        self._streams: dict[str, object] = {}  # The newest stream of each xDS client that is listed.
        self._news = Latest(None)
        self._roll_call = Latest(0)
        self._announcer: Announcer | None = None

    @asynccontextmanager
    async def announced(self, etcd: Etcd, roll_call: Latest[int], keeps_marks: Latest[bool]) -> AsyncIterator[None]:
        async def pass_on(changes: "Latest[int] | Latest[bool]") -> None:
            reader = changes.reader()
            while True:
                self._news.set(None)
                await reader.next()

        def describe() -> FrontendRecord:
            return FrontendRecord(format=FORMAT, frontends=self._frontends(), keeps_marks=keeps_marks.value)

        self._roll_call = roll_call
        async with announced(etcd, describe, self._news) as self._announcer, background() as tasks:
            tasks.start_soon(pass_on, roll_call)
            tasks.start_soon(pass_on, keeps_marks)
            try:
                yield
            finally:
                await self._leave_word(etcd)

    async def _leave_word(self, etcd: Etcd) -> None:
        """xDS clients route on without a server. They stay listed for a lease's time, so that drains await them."""

        async def write(link: Link) -> None:
            key, lease = keyspace(etcd).frontend_key((), f"{self._me.id}-left"), await link.grant(self._ttl)
            await link.txn([ops.put(key, own_record(FrontendRecord(format=FORMAT, frontends=left)), lease.id)])

        if left := self._within_limits([replace(self._listed[id], silent=True) for id in self._streams]):
            with anyio.move_on_after(etcd.timing.sign_off_timeout, shield=True), suppress(RollbookError):
                await etcd.attempt(write, 0)

    async def flush(self) -> bool:
        return self._announcer is not None and await self._announcer.flush()

    def new_id(self) -> str:
        return f"{self._me.id}-{next(self._numbers)}"

    def put(self, client: Frontend) -> None:
        if self._listed.get(client.id) != client:
            self._listed[client.id] = client
            self._news.set(None)

    def remove(self, id: str) -> None:
        self._listed.pop(id, None)
        self._streams.pop(id, None)
        self._news.set(None)

    def lose(self, client: Frontend) -> None:
        """Unless it has been heard from again since `client`."""

        def forget() -> None:
            if self._listed.get(client.id) is silent:
                self.remove(client.id)

        if self._listed.get(client.id) == client:
            self.put(silent := replace(client, silent=True))
            asyncio.get_running_loop().call_later(self._ttl, forget)

    @contextmanager
    def subscribing(self, connection: str, client: Frontend) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with each roll call that the subscriber counts as having applied."""

        def applied(revision: int) -> None:
            if client.id in self._subscribers:
                self.put(replace(client, applied=revision))

        self._subscribers[client.id] = connection
        self.put(client)
        try:
            yield applied
        finally:
            del self._subscribers[client.id]
            self.remove(client.id)

    @contextmanager
    def streaming(self, client: Frontend, may_route: Callable[[], bool]) -> Iterator[Callable[[Frontend], None]]:
        """Gives a function to report an xDS client with. A newer stream of that client takes over."""

        def report(now: Frontend) -> None:
            if is_open and self._streams.get(client.id) is report:
                self.put(now)

        is_open, self._streams[client.id] = True, report
        self.put(client)
        try:
            yield report
        finally:
            is_open = False
            if self._streams.get(client.id) is report:
                if may_route():  # A client that has ended looks just like one that is cut off.
                    self.lose(self._listed[client.id])
                else:
                    self.remove(client.id)

    @contextmanager
    def reporting(self, connection: str) -> Iterator[None]:
        self._reporting[connection] += 1
        try:
            yield
        finally:
            self._reporting[connection] -= 1
            if not self._reporting[connection]:
                del self._reporting[connection]
            self._news.set(None)

    def _frontends(self) -> tuple[Frontend, ...]:
        clients = [each for id, each in self._listed.items() if self._subscribers.get(id) not in self._reporting]
        return replace(self._me, applied=self._roll_call.value), *self._within_limits(clients)

    def _within_limits(self, clients: list[Frontend]) -> tuple[Frontend, ...]:
        """Those that a drain may wait for come first. Past the limit, one entry stands for all the others."""
        called = self._roll_call.value
        listed = heapq.nsmallest(_MOST_LISTED, clients, key=lambda each: (each.applied >= called, not each.using))
        used = itertools.accumulate(sum(map(len, each.using)) for each in listed)
        listed = [each for each, total in zip(listed, used, strict=True) if total <= _MOST_USED_CHARACTERS]
        shown = {each.id for each in listed}
        if others := [each for each in clients if each.id not in shown]:
            listed.append(
                Frontend(
                    id=f"{self._me.id}-others",
                    kind="subscriber",
                    name=f"and {len(others):,} more",
                    applied=min(each.applied for each in others),
                    using=bounded(name for each in others for name in each.using),
                    silent=any(each.silent for each in others),
                )
            )
        return tuple(replace(each, applied=called) if each.applied > called else each for each in listed)
