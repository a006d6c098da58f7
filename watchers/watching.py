"""`watch`, and the handle that readers follow a fleet through."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec.structs import replace

from rollbook.discovery._support.latest import Latest
from rollbook.discovery.errors import Closed, InvalidInput
from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.keys import parse_scope

from .fleet.selector import ANY, Selector
from .fleet.snapshot import Snapshot
from .sources.mirror import Mirror
from .sources.narrowed import narrowed
from .sources.publisher import Publisher
from .sources.relay import Relay


class Watch:
    """A fleet as it changes. Any number of tasks can read it, and a slow one holds up nothing."""

    def __init__(self, view: Publisher, where: Selector, check: Callable[[], None]) -> None:
        self.view = view
        self.where = where
        self._check = check
        self._latest = Latest(view.current)

    def __repr__(self) -> str:
        return f"<Watch of {self.current!r}>"

    @property
    def current(self) -> Snapshot:
        return self._latest.value

    @property
    def confirmed_at(self) -> float:
        """When etcd last proved this view current, as `time.time()` counts. Moving wakes nobody."""
        return self.view.upstream.confirmed_at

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
async def watch(source: Etcd | Relay, scope: str | None = None, where: Selector = ANY) -> AsyncIterator[Watch]:
    """Follow the workers of a namespace, a `namespace.component`, an endpoint, or all of them.

    The block is entered once the first complete list is in. With `where`, only matching workers are
    seen, and only they wake a reader.
    """
    if not (isinstance(source, Etcd | Relay) and isinstance(scope, str | None) and isinstance(where, Selector)):
        raise TypeError("watch takes an open connection, then a scope as text, then a Selector")
    source.check()
    parts = parse_scope(scope)
    async with AsyncExitStack() as stack:
        if isinstance(source, Relay):
            view = await stack.enter_async_context(source.view(parts, where))
        else:
            view = (await stack.enter_async_context(source.services.share(Mirror, source, parts))).view
            await view.until_synced(source.settings.timeout)
            view = await stack.enter_async_context(narrowed(source.services, view, (), where))
        async with open_watch(view, where, source.home.check) as fleet:
            yield fleet


@asynccontextmanager
async def open_watch(view: Publisher, where: Selector, check: Callable[[], None]) -> AsyncIterator[Watch]:
    fleet = Watch(view, where, check)
    try:
        with view.listening(fleet._latest.set):
            yield fleet
    finally:
        fleet._latest.set(replace(fleet.current, status="closed"))
