"""A pool's workers as they come and go: making their clients, judging their requests, and closing."""

import itertools
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from rollbook.discovery._support.latest import Condition, Latest
from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import Closed

from ...fleet.entries import Worker, own_and_group_names
from ...fleet.index import matching
from ...watching import Watch
from .factory import ClientFactory
from .loss_rule import Generation, loss_of
from .picker import Picker
from .ticket import Cleanup, settle
from .worker_client import Binding, WorkerClient, WorkerLost

C = TypeVar("C")

_CHORES_PER_TURN = 100
_FEW_CHANGES = 64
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
        self._retired: set[WorkerClient[C]] = set()
        # The retired that had requests, under the worker's name and under its group's.
        self._finishing: dict[str, set[WorkerClient[C]]] = {}
        self._chores = deque[tuple[Any, ...]]()  # Each is an async function, and its arguments.
        self._a_chore_came = Condition()
        self._cleanups: dict[Binding, list[Cleanup]] = {}  # Those of released tickets that have yet to run.
        self._a_client_closed = Condition()
        for name, worker in matching(picker.snapshot, picker.where).items():
            self._follow(name, worker)

    def in_flight(self) -> dict[str, int]:
        counts = Counter[str]()
        for member in itertools.chain(self._picker.serving.values(), self._retired):
            counts[member.worker.name] += len(member.bindings)
        return dict(+counts)

    def leaving(self) -> list[Worker]:
        """Those that take no more requests by the watch's newest snapshot, and still have some."""
        self.catch_up()
        return [member.worker for member in set().union(*self._finishing.values()) if member.bindings]

    def catch_up(self) -> None:
        """Apply the watch's newest snapshot."""
        older, newer = self._picker.snapshot, self._fleet.current
        if newer is older:
            return
        self._picker.snapshot, serving, lookup = newer, self._picker.serving, newer.workers._trie.get
        workers = {name: lookup(name) for name in newer._touched_since(older)}
        finishing = {member for name in self._finishing.keys() & workers.keys() for member in self._finishing[name]}
        self._picker.is_index_far_behind = len(workers) > max(_FEW_CHANGES, len(serving) // 8)
        absent = [name for name, worker in workers.items() if worker is None]
        others = [name for name in absent if name not in serving]
        # When most workers leave at once, as a large group does, that is quicker than taking each out.
        if 2 * (len(absent) - len(others)) > len(serving):
            self._picker.start_over()
        for name in others:  # Groups and manifests are among these.
            if newer.manifests.get(name) != older.manifests.get(name):
                self._picker.start_over()
            group, was = newer.groups.get(name), older.groups.get(name)
            # It can restart between two snapshots, and stay ready.
            if group and was and group.ready and was.incarnation != group.incarnation:
                workers.update((member, lookup(member)) for member in group.members)
        for name, worker in workers.items():
            self._follow(name, worker)
        for member in finishing:
            self._judge_requests(member, self._drained_grace)
        self._picker.changed()

    def release(self, member: WorkerClient[C], binding: Binding, cleanups: Sequence[Cleanup]) -> None:
        """A request ends when its clean-ups have run, so that they find the client open."""
        if cleanups:
            self._cleanups[binding] = list(cleanups)
            self._plan(self._release_clean, member, binding)
            return
        member.release(binding)
        if member.retired and not member.bindings:
            self.news.set(None)
            self._close_if_finished(member)
        self._picker.changed()

    async def keep_up(self) -> None:
        async for _ in self._fleet:
            self.catch_up()

    async def do_chores(self, tasks: TaskGroup) -> None:
        """A few at a time, so that a large group that comes or goes doesn't hold the event loop."""
        for count in itertools.count(1):
            await self._a_chore_came.until(lambda: self._chores)
            tasks.start_soon(*self._chores.popleft())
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
            for member in self._retired:
                member.fail(partial(Closed, f"the pool closed while a request to {member.worker.name} was in flight"))

    async def close_the_rest(self) -> None:
        """The requests that outlasted the pool, and then their clients."""
        members = list(self._retired)
        for binding in [binding for member in members for binding in member.bindings]:
            if release := binding.release and binding.release():
                release()
        with anyio.CancelScope(shield=True):
            await gather([partial(self._clean_up, binding) for binding in self._cleanups])
            await gather([partial(self._close_client, member) for member in members])

    def _plan(self, *chore: Any) -> None:
        self._chores.append(chore)
        self._a_chore_came.notify()

    def _follow(self, name: str, worker: Worker | None) -> None:
        member = self._picker.serving.get(name)
        if worker is None or self.is_closed or not self._picker.where.matches(worker):
            if member:
                self._retire(member)
            return
        if member and (member.generation is None or member.generation == Generation.of(worker, self._picker.snapshot)):
            member.worker = worker
            self._picker.offer(member)
            return
        if member:
            self._retire(member)
        member = self._picker.serving[name] = WorkerClient(worker, self._max_in_flight)
        self._plan(self._make_client, member)

    def _retire(self, member: WorkerClient[C]) -> None:
        member.retire()
        del self._picker.serving[member.worker.name]
        self._retired.add(member)
        self._picker.withhold(member)
        self._picker.departed.add(member.worker)
        self._close_if_finished(member)
        if member.bindings:
            for name in own_and_group_names(member.worker):
                self._finishing.setdefault(name, set()).add(member)
            self._judge_requests(member, grace=0)

    def _judge_requests(self, member: WorkerClient[C], grace: float) -> None:
        if not (member.bindings and member.generation):
            return
        if loss := loss_of(member.worker.name, member.generation, self._picker.snapshot, self._fleet.where.narrows):
            member.fail(partial(WorkerLost, member.worker, loss.cause), 0 if loss.is_failure else grace)
        else:
            member.reprieve()

    async def _make_client(self, member: WorkerClient[C]) -> None:
        member.generation = Generation.of(member.worker, self._picker.snapshot)
        await member.make(self._factory, self._picker.changed)
        if member.retired:
            self._close_if_finished(member)
        else:
            self._picker.offer(member)

    async def _release_clean(self, member: WorkerClient[C], binding: Binding) -> None:
        await self._clean_up(binding)
        self.release(member, binding, ())

    async def _clean_up(self, binding: Binding) -> None:
        with anyio.move_on_after(_CLEANUP_TIMEOUT):
            while self._cleanups[binding]:
                await settle(self._cleanups[binding].pop())
        del self._cleanups[binding]

    def _close_if_finished(self, member: WorkerClient[C]) -> None:
        if member.is_finished:
            self._plan(self._close_client, member)

    async def _close_client(self, member: WorkerClient[C]) -> None:
        await member.close(self._factory)
        self._retired.discard(member)
        for name in self._finishing.keys() & own_and_group_names(member.worker):
            self._finishing[name].discard(member)
            if not self._finishing[name]:
                del self._finishing[name]
        self._a_client_closed.notify()
