"""The server's one watch of etcd, and the narrowed views that its clients share."""

import math
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import anyio

from rollbook.discovery import Etcd, RollbookError, Unreachable
from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.services import Services
from rollbook.discovery.etcd import Settings
from rollbook.discovery.etcd.connection import connecting
from rollbook.discovery.format.keys import parse_scope
from rollbook.discovery.registrar.worker_keys import keyspace

from ..control.frontends import Listed, stored_records, with_lags
from ..control.upkeep import Upkeep
from ..fleet.departed import Departed
from ..fleet.selector import ANY, Selector
from ..fleet.snapshot import Changes, Snapshot
from ..monitoring.history import History
from ..sources.direct import EtcdSource
from ..sources.mirror import Mirror
from ..sources.narrowed import Dispatcher, narrowed
from ..sources.publisher import Publisher
from .clients import Clients
from .feed import Feed
from .pollers import Pollers


class Hub:
    """The one mirror of etcd behind all that the server gives.

    Until its first list is in, asking it for anything raises, so that nobody takes that for an empty fleet.
    """

    def __init__(self, settings: Settings, services: Services) -> None:
        self.synced: Latest[Mirror | None] = Latest(None)
        self.timing = settings.timing
        self.clients = Clients(settings)
        self.pollers = Pollers(self.clients, settings.timing)
        self.departed = Departed()
        self._settings, self.services = settings, services
        self._etcd: Etcd | None = None
        self._history: History | None = None
        self._returns_by = 0.0

    async def run(self) -> None:
        """Waits for etcd for as long as it takes. Only refused credentials end it."""
        async with connecting(replace(self._settings, timeout=math.inf)) as self._etcd:
            await self._etcd.first_try()
            was_away = self._etcd.error is not None
            async with (
                EtcdSource(self._etcd).open_mirror(()) as mirror,
                self._feed_of(mirror.view),
                self.services.share(Dispatcher, mirror.view) as dispatcher,
            ):
                upkeep = Upkeep(self._etcd, dispatcher)
                async with self.clients.announced(self._etcd, mirror.roll_call, upkeep.may_write):
                    if await self.clients.flush():
                        await mirror.prove_current(0)
                    self._history = History(dispatcher.seen)
                    with dispatcher.listening(partial(self._remember, mirror)):
                        self._returns_by = time.monotonic() + self.timing.longest_return if was_away else 0
                        self.synced.set(mirror)
                        await upkeep.run()

    @property
    def mirror(self) -> Mirror:
        if self.synced.value is None:
            raise self._not_synced()
        return self.synced.value

    @property
    def etcd(self) -> Etcd:
        if self._etcd is None or self.synced.value is None:
            raise self._not_synced()
        return self._etcd

    @property
    def history(self) -> History:
        if self._history is None:
            raise self._not_synced()
        return self._history

    @property
    def awaits_workers(self) -> bool:
        """It started during an outage, and etcd has just come back empty, as it does after a wipe."""
        return time.monotonic() < self._returns_by and not any(self.mirror.view.current.verdicts())

    async def frontends(self) -> list[Listed] | None:
        """Every frontend that etcd lists, with its lag. None if that can't be told now."""
        mirror, keys = self.mirror, keyspace(self.etcd)
        with anyio.move_on_after(self.timing.ping_timeout), suppress(RollbookError):
            if mirror.view.current.status == "live":
                records = await self.etcd.attempt(partial(stored_records, keys=keys))
                return with_lags(records, mirror.view.current, keys, mirror.written_at)
        return None

    @asynccontextmanager
    async def feed(self, scope: str = "", where: Selector = ANY) -> AsyncIterator[Feed]:
        parts = parse_scope(scope)
        async with narrowed(self.services, self.mirror.view, parts, where) as view, self._feed_of(view) as feed:
            yield feed

    def _remember(self, mirror: Mirror, snapshot: Snapshot, changes: Changes) -> None:
        self.history.advance(snapshot, mirror.lost, mirror.unmarked_by, changes)
        for worker in changes.removed.values():
            self.departed.add(worker)

    def _feed_of(self, view: Publisher) -> AbstractAsyncContextManager[Feed]:
        return self.services.share(Feed, view, self._settings.timing.heartbeat)

    def _not_synced(self) -> Unreachable:
        cause = self._etcd and self._etcd.error
        return Unreachable(f"not synced with etcd yet{f': {cause}' if cause else ''}")
