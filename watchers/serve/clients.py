"""The frontends that a server speaks for."""

import asyncio
import heapq
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from msgspec.structs import replace

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.discovery.etcd import Etcd, Settings
from rollbook.discovery.format.frontends import Frontend, FrontendRecord, bounded
from rollbook.discovery.format.records import FORMAT
from rollbook.discovery.frontends.announcer import Announcer, announced

from ..announcing import this_process

_MOST_LISTED = 100
_MOST_USED_CHARACTERS = 200_000


class Clients:
    """The server's one record in etcd: itself, its gRPC subscribers, and the proxies that poll it.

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
            yield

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
        """Those that a drain may wait for come first. Past the limit, one entry stands for all the others."""
        called = self._roll_call.value
        clients = [each for id, each in self._listed.items() if self._subscribers.get(id) not in self._reporting]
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
        me = replace(self._me, applied=called)
        return me, *(replace(each, applied=called) if each.applied > called else each for each in listed)
