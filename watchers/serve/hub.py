"""The server's one watch of etcd, and the narrowed views that its clients share."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import anyio

from rollbook.discovery import Etcd, RollbookError, Unreachable
from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.services import Services
from rollbook.discovery.etcd import Settings
from rollbook.discovery.etcd.connection import connecting
from rollbook.discovery.format.keys import parse_scope

from ..fleet.selector import ANY, Selector
from ..monitoring.alarms import alarms
from ..sources.narrowed import narrowed
from ..sources.publisher import Publisher
from ..sources.reflector import HEARTBEAT
from ..watching import watch
from ..wire.updates import Encoder


class Busy(RollbookError):
    """The server has as many subscribers as it may."""


class Feed:
    """A view, for all who follow it."""

    def __init__(self, view: Publisher) -> None:
        self.view = view
        self.encoder = Encoder(view)
        self.pulse: Latest[object] = Latest(None)
        """Set on each snapshot, and at each heartbeat."""

    async def run(self) -> None:
        with self.view.listening(self.pulse.set):
            while True:
                await anyio.sleep(HEARTBEAT)
                self.pulse.set(None)


class Hub:
    def __init__(self, services: Services, max_subscribers: int) -> None:
        self.subscribers = 0
        self.synced: Latest[Publisher | None] = Latest(None)
        self._etcd: Etcd | None = None
        self._services = services
        self._max_subscribers = max_subscribers

    async def run(self, settings: Settings) -> None:
        """Waits for etcd for as long as it takes. Only refused credentials end it."""
        async with connecting(replace(settings, timeout=math.inf)) as self._etcd:
            await self._etcd.first_link()
            async with watch(self._etcd) as fleet, self._services.share(Feed, fleet.view):
                with alarms(fleet):
                    self.synced.set(fleet.view)
                    await anyio.sleep_forever()

    @property
    def view(self) -> Publisher:
        """Raises until the first list is in, so that nobody mistakes that for an empty fleet."""
        if self.synced.value is None:
            raise self._not_synced()
        return self.synced.value

    @property
    def etcd(self) -> Etcd:
        if self._etcd is None or self.synced.value is None:
            raise self._not_synced()
        return self._etcd

    def _not_synced(self) -> Unreachable:
        cause = self._etcd and self._etcd.error
        return Unreachable(f"not synced with etcd yet{f': {cause}' if cause else ''}")

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Counts one stream or request."""
        if self.subscribers >= self._max_subscribers:
            raise Busy(f"this server has reached its limit of {self._max_subscribers} subscribers")
        self.subscribers += 1
        try:
            yield
        finally:
            self.subscribers -= 1

    @asynccontextmanager
    async def feed(self, scope: str = "", where: Selector = ANY) -> AsyncIterator[Feed]:
        parts = parse_scope(scope)
        async with narrowed(self._services, self.view, parts, where) as view, self._services.share(Feed, view) as feed:
            yield feed
