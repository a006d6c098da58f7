"""An event loop in a thread, through which blocking code uses async functions and scopes.

anyio's portal is not used: it switches threads twice as often for each call, and a forked child, which has
no such thread, would hang on leaving its blocks.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, TypeVar

from rollbook.discovery._support.latest import Latest
from rollbook.discovery.errors import Closed

T = TypeVar("T")


class _Abandoned(Exception):
    """Tells a scope that its block ended with an error, which the caller's thread is raising."""


class Portal:
    """Runs each call on its loop, and blocks the caller until that ends. After `close`, calls raise `Closed`."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()  # So that no call is handed to a loop that has been told to stop.
        self._stopped = False
        self._stop = asyncio.Event()
        started: Future[asyncio.AbstractEventLoop] = Future()

        async def host() -> None:
            started.set_result(asyncio.get_running_loop())
            await self._stop.wait()

        self._thread = threading.Thread(target=asyncio.run, args=[host()], name="rollbook", daemon=True)
        self._thread.start()
        self._loop = started.result()

    def close(self) -> None:
        """Cancels the calls that are still running."""
        if os.getpid() == self._pid:
            with self._lock:
                self._stopped = True
                self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()

    def call(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        future = self._start(function)
        try:
            return future.result()
        except CancelledError:
            raise Closed("the connection is closed") from None
        except KeyboardInterrupt:
            future.cancel()
            raise

    @contextmanager
    def entered(self, scope: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """If the scope ends early, as a superseded registration does, leaving the block raises its error."""
        inside: Future[T] = Future()
        succeeded: Latest[bool | None] = Latest(None)

        async def hold() -> None:
            async with scope as value:
                inside.set_result(value)
                if not await succeeded.until(lambda outcome: outcome is not None):
                    raise _Abandoned

        done, outcome = self._start(hold), False
        either: list[Future[Any]] = [inside, done]
        try:
            wait(either, return_when=FIRST_COMPLETED)
            if not inside.done():
                done.result()
            yield inside.result()
            outcome = True
        finally:
            if not inside.done():
                done.cancel()
            elif os.getpid() == self._pid and not self._stopped:
                self._loop.call_soon_threadsafe(succeeded.set, outcome)
                if (error := done.exception()) and outcome:
                    raise error

    def _start(self, function: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        with self._lock:
            if self._stopped:
                raise Closed("the connection is closed")
            return asyncio.run_coroutine_threadsafe(function(), self._loop)
