"""`watch`, and the handle that readers follow a fleet through."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from msgspec.structs import replace

from rollbook.discovery._support.latest import Latest
from rollbook.discovery.errors import Closed, InvalidInput
from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.keys import parse_scope

from .fleet.selector import ANY, Selector
from .fleet.snapshot import Snapshot
from .sources.direct import EtcdSource
from .sources.publisher import Publisher
from .sources.source import Source


class Watch:
    """A fleet as it changes.

    Any number of tasks can read it. Each gets the newest snapshot when it asks, so a slow one holds up nothing
    and misses no change: `changes_since` spans whatever it skipped.
    """

    def __init__(self, source: Source, view: Publisher, where: Selector) -> None:
        self.where = where
        self._source = source
        self._view = view
        self._latest = Latest(view.current)

    def __repr__(self) -> str:
        return f"<Watch of {self.current!r}>"

    @property
    def current(self) -> Snapshot:
        return self._latest.value

    @property
    def confirmed_at(self) -> float:
        """When etcd last proved this view current, as `time.time()` counts. Moving wakes nobody."""
        return self._view.upstream.confirmed_at

    @property
    def applied_revision(self) -> int:
        """`current` reflects every change up to this etcd revision. It also moves when the view doesn't."""
        return self.current.revision if self.current.status == "closed" else self._view.upstream.applied_revision

    def _check(self) -> None:
        if self.current.status != "closed":
            self._source.check()

    async def wait_for(self, condition: Callable[[Snapshot], object], timeout: float | None = None) -> Snapshot:
        """The first snapshot, from the current one on, that meets the condition.

        Raises `TimeoutError` after `timeout` seconds, and `Closed` if the watch ends first.
        """
        self._check()
        if inspect.iscoroutinefunction(condition):
            raise InvalidInput("a condition must be a plain function; an async one would always count as met")
        async with asyncio.timeout(timeout):
            snapshot, snapshots = self._latest.value, self._latest.reader()
            while not condition(snapshot):
                if snapshot.status == "closed":
                    raise Closed("the watch has ended")
                snapshot = await snapshots.next()
        return snapshot

    async def __aiter__(self) -> AsyncIterator[Snapshot]:
        """The current snapshot, then always the newest. The last one has the status `closed`."""
        self._check()
        snapshots = self._latest.reader()
        yield (snapshot := self._latest.value)
        while snapshot.status != "closed":
            yield (snapshot := await snapshots.next())


@asynccontextmanager
async def watch(source: Etcd | Source, scope: str | None = None, where: Selector = ANY) -> AsyncIterator[Watch]:
    """Follow the workers of a namespace, a `namespace.component`, an endpoint, or all of them.

    The block is entered once the first complete list is in. With `where`, only matching workers are
    seen, and only they wake a reader.
    """
    if not (isinstance(source, Etcd | Source) and isinstance(scope, str | None) and isinstance(where, Selector)):
        raise TypeError("watch takes an open connection, then a scope as text, then a Selector")
    if isinstance(source, Etcd):
        source = EtcdSource(source)
    source.check()
    async with source.open_view(parse_scope(scope), where) as view:
        fleet = Watch(source, view, where)
        try:
            with view.listening(fleet._latest.set):
                yield fleet
        finally:
            fleet._latest.set(replace(fleet.current, status="closed"))
