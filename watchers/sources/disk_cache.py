"""Keeping a view on disk, and starting from it when its source is away."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio import to_thread

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.services import Services
from rollbook.discovery._support.telemetry import log
from rollbook.discovery._support.timing import Timing
from rollbook.discovery.etcd.settings import Caching
from rollbook.discovery.format.keys import format_scope

from ..fleet.snapshot import Snapshot
from .cache_file import CacheFile, Header, Unusable
from .replica import Replica

# A large view is written less often, so that writing takes at most this part of the time.
_BUSY_FRACTION = 0.05
# An unchanged view is written again, so that its age is that of etcd's last confirmation.
_REFRESH = 60.0
_LAST_WRITE_TIMEOUT = 2.0


@asynccontextmanager
async def cached(
    services: Services, replica: Replica, caching: Caching | None, source: str, timing: Timing
) -> AsyncIterator[None]:
    """Entered once the replica has a view from its source or from the cache, or is known to get none from the cache."""
    if caching is None:
        yield
        return
    async with services.share(DiskCache, replica, caching, source, timing) as cache:
        await cache.consulted.wait()
        yield


class DiskCache:
    """Gives a replica its last view if the source fails or is slow at the start, and keeps the file current.

    The replica then stands as if it had been running and were cut off, so it is `stale`, and takes nothing older.
    Files are read and written in a thread. One that can't be is a line in the log, and never an error.
    """

    def __init__(self, replica: Replica, caching: Caching, source: str, timing: Timing) -> None:
        self.consulted = asyncio.Event()
        self._replica, self._max_age, self._timing = replica, caching.max_age, timing
        view = replica.view
        self._file = CacheFile(caching.folder, repr((source, format_scope(view.scope), str(view.where))))
        self._saved: Snapshot | None = None
        self._saved_confirmation = 0.0
        self._complaint = ""
        self._was_declined = False

    async def run(self) -> None:
        try:
            if await self._replica.needs_a_stand_in(self._timing.cache_wait):
                await self._restore()
        finally:
            self.consulted.set()
        view, changes = self._replica.view, Latest[object](None)
        try:
            with view.listening(changes.set):
                while True:
                    started, changed = time.monotonic(), changes.reader()
                    await self._save()
                    if self._saved is not None:
                        await anyio.sleep(max(self._timing.cache_pause, (time.monotonic() - started) / _BUSY_FRACTION))
                    # A view can change at one revision, as when a grace ends. Its next confirmation gets it written.
                    refresh = self._timing.heartbeat if self._was_declined else min(_REFRESH, self._max_age / 4)
                    with anyio.move_on_after(refresh):
                        await changed.next()
        finally:
            with anyio.move_on_after(_LAST_WRITE_TIMEOUT, shield=True):
                await self._save()

    async def _restore(self) -> None:
        try:
            header, entries = await to_thread.run_sync(self._file.read, self._max_age, abandon_on_cancel=True)
        except Unusable as reason:
            log.warning("the cached view %s is not used: %s", self._file.path, reason)
            return
        if self._replica.restore(entries, header.revision, header.applied_revision, header.confirmed_at):
            self._saved, self._saved_confirmation = self._replica.view.current, self._replica.confirmed_at
            log.warning("starting from the cached view %s, %.0f s old", self._file.path, self._replica.unconfirmed_for)

    async def _save(self) -> None:
        replica = self._replica
        snapshot, confirmed_at = replica.view.current, replica.confirmed_at
        if not replica.view.has_published or (snapshot is self._saved and confirmed_at == self._saved_confirmation):
            return
        header = Header(
            origin=self._file.origin,
            revision=snapshot.revision,
            applied_revision=replica.applied_revision,
            confirmed_at=confirmed_at,
        )
        try:
            is_written = await to_thread.run_sync(self._file.write, header, snapshot, abandon_on_cancel=True)
            self._saved, self._saved_confirmation, self._complaint = snapshot, confirmed_at, ""
            self._was_declined = not is_written
        except OSError as error:
            if (complaint := str(error.strerror)) != self._complaint:
                log.warning("the view can't be cached in %s: %s", self._file.path.parent, complaint)
            self._complaint = complaint
