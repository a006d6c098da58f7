"""The chaos run's drains: pools send requests all the time, and none may be at a worker that was proved idle."""

import random
from collections import Counter
from contextlib import suppress

import anyio

from rollbook.discovery import RollbookError
from rollbook.watchers import Selector, drain, frontends, uncordon
from tests.rig.waiting import eventually

TAINT = "drained"
DRAINED = Selector(taints={TAINT})


class Drains:
    """Their workers always claim to be idle, so each proof rests on the frontends' reports alone."""

    def __init__(self, report, seed):
        self.report, self.seed = report, seed
        self.is_over = self.roll_is_lost = False
        self._requests, self._proved = Counter(), set()

    async def keep_sending(self, workers, number):
        dice = random.Random(f"{self.seed}/pool/{number}")
        while True:
            await anyio.sleep(dice.uniform(0, 0.1))
            with suppress(RollbookError):
                async with workers.acquire(timeout=1) as ticket:
                    self.report.requests += 1
                    self._requests[name := ticket.worker.name] += 1
                    try:
                        self._check(name, "began after")
                        await anyio.sleep(dice.uniform(0, 0.2))
                    finally:
                        self._requests[name] -= 1

    async def keep_draining(self, etcd, name, number):
        dice = random.Random(f"{self.seed}/drain/{number}")
        while not self.is_over:
            await anyio.sleep(dice.uniform(0.5, 3))
            self.report.drains[outcome := await self._drain(etcd, name)] += 1
            if outcome == "idle":
                self._proved.add(name)
                self._check(name, "outlasted")
                await anyio.sleep(dice.uniform(0.5, 2))
                self._proved.remove(name)
            await eventually(lambda: self._lift(etcd, name), timeout=120)

    async def until_announced(self, etcd, count):
        """After a wipe, etcd knows nothing of a pool until that has written again."""

        async def all_are_back():
            return len({each.id for each, _ in await frontends(etcd) if each.kind == "pool"}) == count

        await eventually(all_are_back, timeout=60)
        self.roll_is_lost = False

    async def _drain(self, etcd, name):
        """One that begins before the pools are back from a wipe is outside the guarantee. One that spans it is not."""
        lost = []
        with anyio.move_on_after(20), suppress(RollbookError):
            (end,) = await drain(etcd, name, force=True, progress=lambda _: lost.append(self.roll_is_lost))
            return "after a wipe" if lost[0] else end.phase
        return "failed"

    async def _lift(self, etcd, name):
        with suppress(RollbookError):
            return not any(each.error for each in await uncordon(etcd, name))

    def _check(self, name, how):
        if name in self._proved and self._requests[name]:
            self.report.late.append(f"a request {how} the drain of {name}")
