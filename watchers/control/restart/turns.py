"""Taking a worker for a rollout: within the budget, and from no other rollout that is running."""

import operator
from collections.abc import AsyncIterator, Callable, Set
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
from msgspec.structs import replace

from rollbook.discovery.errors import RollbookError
from rollbook.discovery.etcd import Etcd, Link
from rollbook.discovery.etcd.leases import LeaseRenewer
from rollbook.discovery.format.holds import UNMARKED, holds_of, with_holds, without_holds
from rollbook.discovery.format.records import Mark
from rollbook.discovery.registrar.mark_plan import Edit

from ...fleet.selector import ANY
from ...fleet.snapshot import Snapshot
from ...watching import Watch
from ..budgets import WouldEmpty
from ..drain import calling_the_roll, require_held
from ..holding import Held, hold_out, placing
from ..target import Target

HOLD = "restart"


class _Taken(Exception):
    """Another rollout has the worker, or has had it."""


class Turns:
    """Each hold names the rollout's lease. One whose lease has ended was left behind, and is taken over."""

    def __init__(self, etcd: Etcd, fleet: Watch, target: Target, reason: str, force: bool, lease: int) -> None:
        self.failure: RollbookError | None = None
        self._etcd, self._fleet, self._force, self._lease = etcd, fleet, force, f"{lease:x}"
        self._place = calling_the_roll(placing(target, HOLD, reason or "a rolling restart", None, None))
        self._ended = {""}
        self._attempted: set[str] = set()

    def stop(self, failure: RollbookError) -> None:
        self.failure = self.failure or failure

    def may_hold(self, names: list[str]) -> bool:
        return names[0] in self._attempted

    def release(self, mark: Mark) -> Mark:
        return without_holds(mark, [HOLD] if _holder(mark) == self._lease else [])

    async def take(self, names: list[str], done: Set[str], waiting: Callable[[str], None]) -> Held | None:
        """None once they are all `done`. The budget is waited for only while some rollout may give a worker back.

        Even `force` overrides it only once no other rollout has a worker out.
        """
        force = False
        while not done >= {*names}:
            if self.failure:
                raise self.failure
            seen, listed = self._fleet.current, list[Snapshot]()
            try:
                self._attempted.add(names[0])
                plan = partial(self._plan, names, done, listed)
                first = Target(names[0], None, ANY)
                held = await hold_out(self._etcd, first, plan, force=force, dry_run=False, along=names)
            except (_Taken, WouldEmpty) as refusal:
                self._attempted.remove(names[0])
                holders, is_budget = self._holders(listed[-1]), isinstance(refusal, WouldEmpty)
                if force := is_budget and self._force and holders <= {self._lease}:
                    continue
                if is_budget and not holders:
                    raise
                is_running = await self._any_is_running(listed[-1])
                if is_running:
                    waiting(f"for the budget: {refusal}" if is_budget else "for another rollout")
                if is_running or not self._shows_stamps(listed[-1], names):
                    with suppress(TimeoutError):  # The end of a lease shows in no snapshot.
                        await self._fleet.wait_for(partial(operator.is_not, seen), self._etcd.timing.longest_backoff)
            else:
                require_held(held)
                return held
        return None

    def _plan(
        self, names: list[str], done: Set[str], listed: list[Snapshot], snapshot: Snapshot, _: list[str]
    ) -> dict[str, Edit]:
        def place(mark: Mark) -> Mark:
            holds = holds_of(mark := self._place(mark))
            return with_holds(mark, {**holds, HOLD: replace(holds[HOLD], lease=self._lease)})

        listed.append(snapshot)
        is_held = any(_holder(_mark(snapshot, name)) not in {*self._ended, self._lease} for name in names)
        if is_held or done >= {*names} or not self._shows_stamps(snapshot, names):
            raise _Taken
        return dict.fromkeys(names, place)

    def _shows_stamps(self, listed: Snapshot, names: list[str]) -> bool:
        """Until the watch does, a worker that is done would be taken again."""
        return all(_mark(listed, name).rollout == _mark(self._fleet.current, name).rollout for name in names)

    def _holders(self, snapshot: Snapshot) -> set[str]:
        return {_holder(each.mark) for each in snapshot.excluded.values()} - self._ended

    async def _any_is_running(self, snapshot: Snapshot) -> bool:
        for lease in self._holders(snapshot):
            if not await self._etcd.attempt(partial(Link.is_alive, lease=int(lease, 16))):
                self._ended.add(lease)
        return bool(self._holders(snapshot))


def _holder(mark: Mark | None) -> str:
    return hold.lease if (hold := holds_of(mark).get(HOLD)) else ""


def _mark(snapshot: Snapshot, name: str) -> Mark:
    verdict = snapshot.get(name)
    return (verdict and verdict.mark) or UNMARKED


@asynccontextmanager
async def taking_turns(etcd: Etcd, fleet: Watch, target: Target, reason: str, force: bool) -> AsyncIterator[Turns]:
    def lose(_: object) -> None:
        turns.stop(RollbookError("the rollout was cut off from etcd for too long; run the same command again"))

    async with etcd.services.share(LeaseRenewer, etcd) as renewer:
        lease = await etcd.attempt(lambda link: renewer.grant(link, etcd.settings.lease_ttl, lose))
        try:
            yield (turns := Turns(etcd, fleet, target, reason, force, lease.id))
        finally:
            renewer.drop(lease)
            with anyio.move_on_after(etcd.timing.sign_off_timeout, shield=True), suppress(RollbookError):
                await etcd.attempt(lambda link: link.revoke(lease.id))
