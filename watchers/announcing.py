"""`announce`: how whatever routes makes drains wait for it."""

import os
import secrets
import socket
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from msgspec.structs import replace

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.frontends import MAX_NAME, Frontend, bounded
from rollbook.discovery.format.keys import format_scope

from .fleet.entries import Worker, own_and_group_names
from .fleet.snapshot import Snapshot
from .watching import Watch


def this_process(kind: str, name: str = "", scope: str = "") -> Frontend:
    if not isinstance(name, str) or len(name) > MAX_NAME or not name.isprintable():
        raise InvalidInput(f"a frontend's name must be one line of up to {MAX_NAME} characters")
    name = name or f"{Path(sys.argv[0]).name[:100]}[{os.getpid()}]".encode(errors="replace").decode()
    return Frontend(id=secrets.token_hex(8), kind=kind, host=socket.gethostname(), name=name, scope=scope)


@asynccontextmanager
async def answering_roll_calls(
    fleet: Watch,
    kind: str,
    name: str,
    leaving: Callable[[], Iterable[Worker]],
    news: Latest[None],
    is_current: Callable[[], bool] = lambda: True,
) -> AsyncIterator[None]:
    """Report for the block. Set `news` when the last request on a worker that has left has ended.

    `leaving` gives such workers as still have requests. `is_current` says whether picks go by `fleet.current`.
    """
    upstream, me = fleet._view.upstream, this_process(kind, name, format_scope(fleet._view.scope))

    def describe() -> Frontend:
        nonlocal me
        if is_current():
            using = bounded(name for each in leaving() for name in own_and_group_names(each))
            me = replace(me, applied=upstream.roll_call.value, using=using)
        return me

    async def listen() -> None:
        calls = upstream.roll_call.reader()
        while True:
            news.set(None)
            await calls.next()

    async with background() as tasks:
        tasks.start_soon(listen)
        async with upstream.announcing(describe, news):
            yield


class Announcement:
    """What `announce` gives. Use it only from the watch's event loop."""

    def __init__(self, fleet: Watch) -> None:
        self._fleet = fleet
        self._news = Latest(None)
        self._requests = Counter[str]()
        self._workers: dict[str, Worker] = {}
        self._table: Snapshot | None = None
        self._is_behind = False
        self._reported: set[str] = set()

    @contextmanager
    def request(self, worker: Worker) -> Iterator[None]:
        """Wrap each request in this, with no `await` between the pick and the block."""
        name = worker.name
        self._requests[name] += 1
        self._workers[name] = worker
        try:
            yield
        finally:
            self._requests[name] -= 1
            if not self._requests[name]:
                del self._requests[name], self._workers[name]
                if name in self._reported:
                    self._news.set(None)

    def applied(self, snapshot: Snapshot) -> None:
        """For a router with a table of its own: it now picks only from this snapshot's workers."""
        self._table = snapshot
        if self._is_behind:
            self._news.set(None)

    def _is_current(self) -> bool:
        self._is_behind = not (self._table is None or self._table is self._fleet.current)
        return not self._is_behind

    def _leaving(self) -> list[Worker]:
        self._reported = {name for name in self._workers if name not in self._fleet.current.workers}
        return [self._workers[name] for name in self._reported]


@asynccontextmanager
async def announce(fleet: Watch, name: str = "") -> AsyncIterator[Announcement]:
    """Make drains wait for this program, which routes by `fleet` with code of its own. A pool needs no such call."""
    fleet._check()
    me = Announcement(fleet)
    async with answering_roll_calls(fleet, "router", name, me._leaving, me._news, me._is_current):
        yield me
