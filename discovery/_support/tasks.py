"""Structured concurrency as rollbook uses it: background work lives only inside `async with`."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Generic, Protocol, TypeVar

import anyio
from anyio.abc import TaskGroup

# anyio would import its backend on first use, and hold the host's event loop for that long.
with suppress(ImportError):
    import_module("anyio._backends._asyncio")

T = TypeVar("T")


@asynccontextmanager
async def background() -> AsyncIterator[TaskGroup]:
    """Tasks that are cancelled when the block ends."""
    async with task_group() as tasks:
        yield tasks
        tasks.cancel_scope.cancel()


async def gather(jobs: Iterable[Callable[[], Coroutine[Any, Any, object]]]) -> None:
    async with task_group() as tasks:
        for job in jobs:
            tasks.start_soon(job)


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group whose error a plain `except` catches."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
        return
    except BaseExceptionGroup as group:
        # Tasks that share a connection fail together, for one cause.
        if len({type(error) for error in group.exceptions}) > 1:
            raise
        lone = group.exceptions[0]
    raise lone  # Outside the handler, so that the group doesn't become its context.


def first_error(error: BaseException) -> BaseException:
    """The error itself, or the first one inside a group of any depth."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


class Latest(Generic[T]):
    """One value that readers can wait on. A slow reader skips to the newest, and holds no queue."""

    __slots__ = ("_changed", "value")

    def __init__(self, value: T) -> None:
        self.value = value
        self._changed: asyncio.Event | None = None

    def set(self, value: T) -> None:
        self.value = value
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def changed(self) -> None:
        """Wait for the next `set`."""
        if self._changed is None:
            self._changed = asyncio.Event()
        await self._changed.wait()

    async def until(self, condition: Callable[[T], object]) -> T:
        while not condition(self.value):
            await self.changed()
        return self.value


class Backoff:
    """Growing pauses, jittered so that a fleet doesn't return all at once."""

    def __init__(self, first: float = 0.05, longest: float = 1.0) -> None:
        self._first = self._next = first
        self._longest = longest

    def reset(self) -> None:
        self._next = self._first

    async def pause(self) -> None:
        await anyio.sleep(self._next * random.uniform(0.5, 1))
        self._next = min(self._next * 2, self._longest)


class Service(Protocol):
    async def run(self) -> None:
        """Work until cancelled."""


S = TypeVar("S", bound=Service)


@dataclass
class _Running:
    service: Any
    users: int = 0
    scope: anyio.CancelScope = field(default_factory=lambda: anyio.CancelScope(shield=True))
    ended: anyio.Event = field(default_factory=anyio.Event)

    async def run(self) -> None:
        try:
            with self.scope:
                await self.service.run()
        finally:
            self.ended.set()


class Services:
    """Work that several blocks share: it starts with its first user, and ends with its last.

    It goes on while its users are being cancelled, so that their shielded clean-up can still rely on it.
    """

    def __init__(self, tasks: TaskGroup) -> None:
        self.tasks = tasks
        self._running: dict[Hashable, _Running] = {}

    @asynccontextmanager
    async def share(self, make: Callable[..., S], *args: Hashable) -> AsyncIterator[S]:
        """The one running `make(*args)`."""
        key = (make, *args)
        running = self._running.get(key)
        if running is None:
            running = self._running[key] = _Running(make(*args))
            self.tasks.start_soon(running.run)
        running.users += 1
        try:
            yield running.service
        finally:
            running.users -= 1
            if not running.users:
                del self._running[key]
                running.scope.cancel()
                with anyio.CancelScope(shield=True):
                    await running.ended.wait()


@asynccontextmanager
async def open_services() -> AsyncIterator[Services]:
    async with background() as tasks:
        services = Services(tasks)
        try:
            yield services
        finally:
            for running in services._running.values():
                running.scope.cancel()


@contextmanager
def running_shielded(tasks: TaskGroup, work: Callable[[], Coroutine[Any, Any, object]]) -> Iterator[None]:
    """Run `work` until the block ends, even while the block is being cancelled."""
    scope = anyio.CancelScope(shield=True)

    async def run() -> None:
        with scope:
            await work()

    tasks.start_soon(run)
    try:
        yield
    finally:
        scope.cancel()
