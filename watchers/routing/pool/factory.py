"""Making and closing a user's clients, whether the user's functions are async or blocking."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, TypeVar

import anyio
from anyio import to_thread

from rollbook.discovery._support.telemetry import log

from ...fleet.entries import Worker

C = TypeVar("C")

Factory = Callable[[Worker], Awaitable[C] | C]

# Far more than the default, so that some stuck factories don't hold up the others.
_THREADS = 512


class ClientFactory(Generic[C]):
    def __init__(self, factory: Factory[C], close: Callable[[C], object] | None) -> None:
        self._factory: Callable[[Worker], Any] = factory
        self._close = close
        self._threads = anyio.CapacityLimiter(_THREADS)

    async def make(self, worker: Worker, keep: Callable[[C], None]) -> None:
        """Hands the client to `keep`. One that a thread finishes after a cancellation is closed instead."""
        if inspect.iscoroutinefunction(self._factory):
            keep(await self._factory(worker))
            return
        handover, wanted = threading.Lock(), True
        pending: list[Awaitable[C]] = []

        def make_blocking() -> None:
            made = self._factory(worker)
            with handover:
                if wanted:
                    (pending.append if inspect.iscoroutine(made) else keep)(made)
                    return
            if inspect.iscoroutine(made):
                made.close()
            else:
                asyncio.run(self._close_here(made))

        try:
            await to_thread.run_sync(make_blocking, abandon_on_cancel=True, limiter=self._threads)
        finally:
            with handover:
                wanted = False
        for coroutine in pending:  # A plain function that returns a coroutine, such as a lambda.
            keep(await coroutine)

    async def close(self, client: C) -> None:
        """Never raises."""
        try:
            closer = self._closer(client)
            if inspect.iscoroutinefunction(closer):
                await closer()
            elif closer:
                result = await to_thread.run_sync(closer, abandon_on_cancel=True, limiter=self._threads)
                if inspect.isawaitable(result):
                    await result
        except Exception:
            log.exception("closing a pool's client failed")

    async def _close_here(self, client: C) -> None:
        if (closer := self._closer(client)) and inspect.isawaitable(result := closer()):
            await result

    def _closer(self, client: C) -> Callable[[], object] | None:
        if self._close:
            return partial(self._close, client)
        return getattr(client, "aclose", None) or getattr(client, "close", None)
