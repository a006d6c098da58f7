"""An event loop in a thread, through which blocking code uses async scopes."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import TypeVar

import anyio
from anyio.abc import TaskStatus
from anyio.from_thread import BlockingPortal

from rollbook.discovery.tasks import Latest

T = TypeVar("T")

# A forked child has no such thread, so when it leaves these blocks there is nobody to wait for. That is why
# anyio's own helpers are not used here.


@contextmanager
def open_portal() -> Iterator[BlockingPortal]:
    opened: Future[BlockingPortal] = Future()

    async def host() -> None:
        async with BlockingPortal() as portal:
            opened.set_result(portal)
            await portal.sleep_until_stopped()

    thread, pid = threading.Thread(target=anyio.run, args=[host], name="rollbook", daemon=True), os.getpid()
    thread.start()
    portal = opened.result()
    try:
        yield portal
    finally:
        if os.getpid() == pid:
            portal.call(portal.stop, True)
            thread.join()


class _Abandoned(Exception):
    """Tells a scope that its block ended with an error, which the caller's thread is raising."""


@contextmanager
def entered(portal: BlockingPortal, scope: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """If the scope ends early, as a superseded registration does, leaving the block raises its error."""
    succeeded: Latest[bool | None] = Latest(None)

    async def hold(task_status: TaskStatus[T]) -> None:
        async with scope as value:
            task_status.started(value)
            if not await succeeded.until(lambda outcome: outcome is not None):
                raise _Abandoned

    (done, value), pid, outcome = portal.start_task(hold), os.getpid(), False
    try:
        yield value
        outcome = True
    finally:
        if os.getpid() == pid:
            portal.call(succeeded.set, outcome)
            if (error := done.exception()) and outcome:
                raise error
