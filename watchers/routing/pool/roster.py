"""A pool's workers as they come and go: making their clients, judging their requests, and closing."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from rollbook.discovery._support.latest import Condition, Latest
from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import Closed

from ...fleet.entries import Worker, group_name_of
from ...fleet.index import matching
from ...watching import Watch
from .factory import ClientFactory
from .loss_rule import Identity, loss_of
from .picker import Picker
from .ticket import Cleanup, settle
from .worker_client import Claim, WorkerClient, WorkerLost

C = TypeVar("C")

_CHORES_PER_TURN = 100
_CLEANUP_TIMEOUT = 5.0


class Roster(Generic[C]):
    """Follows the watch, and keeps the picker's members equal to the routable workers that match.

    A member that leaves is retired: it takes no more requests, and its client is closed when the last has ended.
    Those requests run to their end if the worker left in order, and are cancelled if it died.
    """

    def __init__(
        self, fleet: Watch, picker: Picker[C], factory: ClientFactory[C], max_in_flight: float, drained_grace: float
    ) -> None:
        self.is_closed = False
        self.news = Latest(None)
        """Set when the last request on a retired member has ended."""
        self._fleet, self._picker, self._factory = fleet, picker, factory
        self._max_in_flight, self._drained_grace = max_in_flight, drained_grace
        self._retired: dict[str, set[WorkerClient[C]]] = {}
        self._finishing: dict[str, set[WorkerClient[C]]] = {}  # The retired that have requests, by group.
        self._chores: asyncio.Queue[Callable[[], Coroutine[Any, Any, None]]] = asyncio.Queue()
        self._cleanups: dict[Claim, list[Cleanup]] = {}  # Those of released tickets that have yet to run.
        self._a_client_closed = Condition()
        for name, worker in matching(picker.snapshot, picker.where).items():
            self._follow(name, worker)

    def in_flight(self) -> dict[str, int]:
        counts = Counter[str]()
        for member in itertools.chain(self._picker.serving.values(), *self._retired.values()):
            counts[member.worker.name] += len(member.claims)
        return dict(+counts)

    def leaving(self) -> list[Worker]:
        """Those that take no more requests by the watch's newest snapshot, and still have some."""
        self.catch_up()
        return [member.worker for some in self._finishing.values() for member in some if member.claims]

    def catch_up(self) -> None:
        """Apply the watch's newest snapshot."""
        older, newer = self._picker.snapshot, self._fleet.current
        if newer is older:
            return
        self._picker.snapshot, changes = newer, newer.changes_since(older)
        finishing = {member for name in changes.groups for member in self._finishing.get(name, ())}
        names = changes.verdict_names()
        # When most workers leave at once, as a large group does, that is quicker than taking each out.
        if changes.manifests or 2 * len(changes.removed) > len(self._picker.serving):
            self._picker.start_over()
        for name, group in changes.groups.items():  # It can restart between two snapshots, and stay ready.
            if group and group.ready and name in older.groups and older.groups[name].incarnation != group.incarnation:
                names.update(group.members)
        for name in names:
            finishing.update(self._retired.get(name, ()))
            self._follow(name, newer.workers.get(name))
        for member in finishing:
            self._judge_requests(member, self._drained_grace)
        self._picker.changed()

    def release(self, member: WorkerClient[C], claim: Claim, cleanups: Sequence[Cleanup]) -> None:
        """A request ends when its clean-ups have run, so that they find the client open."""
        if cleanups:
            self._cleanups[claim] = list(cleanups)
            self._chores.put_nowait(partial(self._release_clean, member, claim))
            return
        member.release(claim)
        if member.retired and not member.claims:
            self.news.set(None)
            self._close_if_finished(member)
        self._picker.changed()

    async def keep_up(self) -> None:
        async for _ in self._fleet:
            self.catch_up()

    async def do_chores(self, tasks: TaskGroup) -> None:
        """A few at a time, so that a large group that comes or goes doesn't hold the event loop."""
        for count in itertools.count(1):
            tasks.start_soon(await self._chores.get())
            if count % _CHORES_PER_TURN == 0:
                await checkpoint()

    async def close(self, timeout: float) -> None:
        self.is_closed = True
        self._picker.start_over()
        for member in list(self._picker.serving.values()):
            self._retire(member)
        self._picker.changed()
        try:
            with anyio.move_on_after(timeout):
                await self._a_client_closed.until(lambda: not self._retired)
        finally:
            for members in self._retired.values():
                for member in members:
                    member.fail(
                        partial(Closed, f"the pool closed while a request to {member.worker.name} was in flight")
                    )

    async def close_the_rest(self) -> None:
        """The requests that outlasted the pool, and then their clients."""
        members = list(itertools.chain(*self._retired.values()))
        for claim in [claim for member in members for claim in member.claims]:
            if release := claim.release and claim.release():
                release()
        with anyio.CancelScope(shield=True):
            await gather([partial(self._clean_up, claim) for claim in self._cleanups])
            await gather([partial(self._close_client, member) for member in members])

    def _follow(self, name: str, worker: Worker | None) -> None:
        member = self._picker.serving.get(name)
        if worker is None or self.is_closed or not self._picker.where.matches(worker):
            if member:
                self._retire(member)
            return
        identity = Identity.of(worker, self._picker.snapshot)
        if member and member.identity == identity:
            member.worker = worker
            self._picker.offer(member)
            return
        if member:
            self._retire(member)
        member = self._picker.serving[name] = WorkerClient(worker, identity, self._max_in_flight)
        self._chores.put_nowait(partial(self._make_client, member))

    def _retire(self, member: WorkerClient[C]) -> None:
        member.retire()
        del self._picker.serving[member.worker.name]
        self._retired.setdefault(member.worker.name, set()).add(member)
        self._picker.withhold(member)
        self._picker.departed.add(member.worker)
        self._close_if_finished(member)
        if member.claims:
            self._finishing.setdefault(group_name_of(member.worker), set()).add(member)
            self._judge_requests(member, grace=0)

    def _judge_requests(self, member: WorkerClient[C], grace: float) -> None:
        if not member.claims:
            return
        if loss := loss_of(member.worker.name, member.identity, self._picker.snapshot, self._fleet.where.narrows):
            member.fail(partial(WorkerLost, member.worker, loss.cause), 0 if loss.is_failure else grace)
        else:
            member.reprieve()

    async def _make_client(self, member: WorkerClient[C]) -> None:
        await member.make(self._factory, self._picker.changed)
        if member.retired:
            self._close_if_finished(member)
        else:
            self._picker.offer(member)

    async def _release_clean(self, member: WorkerClient[C], claim: Claim) -> None:
        await self._clean_up(claim)
        self.release(member, claim, ())

    async def _clean_up(self, claim: Claim) -> None:
        with anyio.move_on_after(_CLEANUP_TIMEOUT):
            while self._cleanups[claim]:
                await settle(self._cleanups[claim].pop())
        del self._cleanups[claim]

    def _close_if_finished(self, member: WorkerClient[C]) -> None:
        if member.is_finished:
            self._chores.put_nowait(partial(self._close_client, member))

    async def _close_client(self, member: WorkerClient[C]) -> None:
        await member.close(self._factory)
        _discard(self._retired, member.worker.name, member)
        _discard(self._finishing, group_name_of(member.worker), member)
        self._a_client_closed.notify()


def _discard(sets: dict[str, set[WorkerClient[C]]], key: str, member: WorkerClient[C]) -> None:
    if member in sets.get(key, ()):
        sets[key].remove(member)
        if not sets[key]:
            del sets[key]
