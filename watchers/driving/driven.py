"""A router that this process drives, as a frontend."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext

import anyio
from msgspec.structs import replace

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.discovery._support.timing import Timing
from rollbook.discovery.errors import Closed
from rollbook.discovery.format.frontends import MAX_NAME, bounded
from rollbook.discovery.format.keys import format_scope

from ..announcing import this_process
from ..fleet.snapshot import Snapshot
from ..watching import Watch


class Driven:
    """`look` gives a snapshot with its roll call. Drains wait until that is passed to `confirm`.

    The router may lag by any number of changes, and each confirmation still counts for all that came before its look.
    """

    def __init__(self, fleet: Watch, name: str, timing: Timing) -> None:
        self.is_trusted = False
        """Till then the router may know better: the view is cached or stale, or is empty and may follow a wipe."""
        self._timing, self._live_since = timing, math.inf
        self.changes: Latest[object] = Latest(None)
        """Set on each snapshot and roll call."""
        self._fleet, self._roll_call = fleet, fleet._view.upstream.roll_call
        self._me = this_process("router", ascii(name)[1:-1][:MAX_NAME], format_scope(fleet._view.scope))
        self._news, self._unseen = Latest(None), self.changes.reader()

    def look(self) -> tuple[Snapshot, int]:
        snapshot, self._unseen = self._fleet.current, self.changes.reader()
        if snapshot.status == "closed":
            raise Closed("the watch has ended")
        if not self.is_trusted and snapshot.status == "live":
            self._live_since = min(self._live_since, now := time.monotonic())
            self.is_trusted = any(snapshot.verdicts()) or now - self._live_since >= self._timing.longest_return
        return snapshot, self._roll_call.value

    async def wait(self, longest: float) -> None:
        """For a change since the last look."""
        with anyio.move_on_after(longest):
            await self._unseen.next()

    def confirm(self, roll_call: int, using: Iterable[str] = (), after: float = 0) -> None:
        asyncio.get_running_loop().call_later(after, self._report, roll_call, bounded(using))

    def _report(self, roll_call: int, using: frozenset[str]) -> None:
        me = replace(self._me, applied=roll_call, using=using)
        if me != self._me and roll_call <= self._roll_call.value:
            self._me = me
            self._news.set(None)

    async def _follow_roll_calls(self) -> None:
        calls = self._roll_call.reader()
        while True:
            if await calls.next() < self._me.applied:  # etcd has been wiped, and counts anew.
                self._report(0, frozenset())
            self.changes.set(None)


@asynccontextmanager
async def driving(fleet: Watch, name: str, timing: Timing, is_frontend: bool = True) -> AsyncIterator[Driven]:
    """The router outlives the block, so a drain that it has not confirmed by then ends with no proof."""
    driven = Driven(fleet, name, timing)
    announced = fleet._view.upstream.announcing(lambda: driven._me, driven._news) if is_frontend else nullcontext()
    async with announced, background() as tasks:
        tasks.start_soon(driven._follow_roll_calls)
        try:
            with fleet._view.listening(driven.changes.set):
                yield driven
        finally:
            driven._me = replace(driven._me, silent=True)
