"""Keeping the event loop free for renewals, in a process with thousands of workers."""

import asyncio
import operator
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
from anyio.lowlevel import checkpoint

from .latest import Latest

_WRITES_AT_ONCE = 16
_SHORT_TURN = 0.001
# A host whose turns are always long must not stop all work.
_MOST_TURNS_WAITED = 50


class Pacer:
    """Lets renewals go first, then writes, and then work that can wait.

    Each message to etcd takes turns of the event loop, and the GIL for gRPC's thread. If all ran at once on a busy
    host, the renewals would come too late, and the lost leases would add more work.
    """

    def __init__(self) -> None:
        self._is_renewing = Latest(False)
        self._write_slots = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._turnstile = asyncio.Lock()

    @contextmanager
    def renewing(self) -> Iterator[None]:
        self._is_renewing.set(True)
        try:
            yield
        finally:
            self._is_renewing.set(False)

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        async with self._write_slots:
            await self._is_renewing.until(operator.not_)
            yield

    async def give_way(self) -> None:
        """Callers go on singly, when the loop has little else to do."""
        async with self._turnstile:
            for _ in range(_MOST_TURNS_WAITED):
                await self._is_renewing.until(operator.not_)
                before = anyio.current_time()
                await checkpoint()
                if anyio.current_time() - before < _SHORT_TURN and not self._write_slots.locked():
                    return
