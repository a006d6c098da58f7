"""Structured concurrency as rollbook uses it: background work lives only inside `async with`."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from typing import Any

import anyio
from anyio.abc import TaskGroup

from ..errors import RollbookError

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
    """A task group whose error a plain `except` catches. Several errors stay a group, unless they tell as one."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
        return
    except BaseExceptionGroup as group:
        if (lone := _as_one(group.exceptions)) is None:
            raise
    raise lone  # Outside the handler, so that the group doesn't become its context.


def _as_one(errors: Sequence[BaseException]) -> BaseException | None:
    """Our own errors of one kind become one that tells of each: tasks that share a connection fail together."""
    first, kind = errors[0], type(errors[0])
    if all(error is first for error in errors):
        return first
    if not issubclass(kind, RollbookError) or any(type(error) is not kind for error in errors):
        return None
    messages = dict.fromkeys(map(str, errors))
    if len(messages) == 1:
        return first
    merged = kind.__new__(kind)  # Each kind has its own constructor, and others may still hold `first`.
    merged.args, merged.__dict__ = ("; ".join(messages),), dict(vars(first))
    return merged.with_traceback(first.__traceback__)


def leaves(error: BaseException) -> list[BaseException]:
    """The error itself, or all those inside a group of any depth."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [error]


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
