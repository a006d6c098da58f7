"""Structured concurrency as rollbook uses it: background work lives only inside `async with`."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from typing import Any

import anyio
from anyio.abc import TaskGroup

# anyio would import its backend on first use, and hold the host's event loop for that long.
with suppress(ImportError):
    import_module("anyio._backends._asyncio")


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


class ShieldedTask:
    """Runs until it is closed, even while its task group is being cancelled."""

    def __init__(self, tasks: TaskGroup, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self.ended = anyio.Event()
        self._scope = anyio.CancelScope(shield=True)
        tasks.start_soon(self._run, work)

    def close(self) -> None:
        self._scope.cancel()

    async def _run(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        try:
            with self._scope:
                await work()
        finally:
            self.ended.set()
