"""Views of only the workers that a scope and a selector match, routable or not, and of their groups."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio

from rollbook.discovery._support.services import Services
from rollbook.discovery.format.keys import MANIFESTS, Scope, manifest_name, scopes_of

from ..fleet.entries import Entry, Verdict, as_worker, duty_of, group_name_of
from ..fleet.index import matching
from ..fleet.selector import Facet, Selector, facets
from ..fleet.snapshot import Changes, Snapshot
from .publisher import Publisher

Concern = Facet | tuple[Scope]
"""What a narrowed view is told of: the first facet that it requires, or else its scope; and its groups."""
_FEW = 2


@asynccontextmanager
async def narrowed(services: Services, parent: Publisher, scope: Scope, where: Selector) -> AsyncIterator[Publisher]:
    if not (scope or where.narrows):
        yield parent
        return
    async with (
        services.share(Dispatcher, parent) as dispatcher,
        services.share(Narrowed, dispatcher, scope, where) as own,
    ):
        yield own.view


class Dispatcher:
    """Works out each change of a view once, for its listeners and its narrowed views.

    A narrowed view gets only those that can concern it, so that a thousand cost little more than one.
    """

    def __init__(self, parent: Publisher) -> None:
        self.parent = parent
        self.seen = parent.current
        self.all: set[Narrowed] = set()
        self._followers: dict[Concern, set[Narrowed]] = {}
        self._listeners: list[Callable[[Snapshot, Changes], None]] = []

    async def run(self) -> None:
        with self.parent.listening(self.dispatch):
            self.dispatch(self.parent.current)
            await anyio.sleep_forever()

    @contextmanager
    def listening(self, listener: Callable[[Snapshot, Changes], None]) -> Iterator[None]:
        """`listener` hears of each snapshot after `seen`, on the event path."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def attach(self, concern: Concern, follower: "Narrowed") -> None:
        self._followers.setdefault(concern, set()).add(follower)

    def detach(self, concern: Concern, follower: "Narrowed") -> None:
        self._followers[concern].remove(follower)
        if not self._followers[concern]:
            del self._followers[concern]

    def dispatch(self, snapshot: Snapshot) -> None:
        older, self.seen = self.seen, snapshot
        changes = snapshot.changes_since(older)
        for listener in self._listeners:
            listener(snapshot, changes)
        if self.all:
            self._narrow(older, snapshot, changes)

    def _narrow(self, older: Snapshot, snapshot: Snapshot, changes: Changes) -> None:
        names, followers = changes.verdict_names(), self._followers
        due: defaultdict[Narrowed, set[str]] = defaultdict(set)
        # For a few followers, looking at a worker costs less than finding out whom it concerns.
        if len(self.all) <= _FEW:
            due.update((each, names) for each in self.all)
        else:
            invalid = {name for name in changes.excluded if name.startswith(MANIFESTS)}
            if invalid or changes.manifests or (snapshot.status, snapshot.error) != (older.status, older.error):
                due.update((each, set(invalid)) for each in self.all)
            for name in names:
                for concern in (*_concerns(older.get(name)), *_concerns(snapshot.get(name))):
                    for follower in followers.get(concern, ()):
                        due[follower].add(name)
            for name in changes.groups:
                for follower in followers.get(("group", name), ()):
                    due.setdefault(follower, set())
        for follower, some in due.items():
            follower.follow(snapshot, some, changes.groups, changes.manifests)


def _concerns(verdict: Verdict | None) -> Iterator[Concern]:
    if verdict:
        yield from zip(scopes_of(verdict.name))
        if worker := as_worker(verdict):
            yield from facets(worker)
        elif duty := duty_of(verdict):
            yield from (("model", duty[1]), ("role", duty[2]))


class Narrowed:
    """The parent's matching workers, at the parent's revisions, with their groups and their namespaces' manifests."""

    def __init__(self, dispatcher: Dispatcher, scope: Scope, selector: Selector) -> None:
        self.view = Publisher(dispatcher.parent.upstream, scope or dispatcher.parent.scope, selector)
        self._dispatcher = dispatcher
        self._scope, self._selector = scope, selector
        self._concern: Concern = selector.required[0] if selector.required else (scope,)
        self._members = Counter[str]()  # How many matching workers each group has.
        dispatcher.all.add(self)
        dispatcher.attach(self._concern, self)
        snapshot = dispatcher.seen
        self.follow(snapshot, [*matching(snapshot, selector), *snapshot.excluded], (), snapshot.manifests)

    async def run(self) -> None:
        try:
            await anyio.sleep_forever()
        finally:
            self.view.set_status("closed")
            self._dispatcher.all.remove(self)
            for concern in (self._concern, *(("group", name) for name in self._members)):
                self._dispatcher.detach(concern, self)

    def follow(
        self, snapshot: Snapshot, changed: Iterable[str], groups: Iterable[str], manifests: Iterable[str]
    ) -> None:
        entries: dict[str, Entry | None] = {}
        current, joined = self.view.current, Counter[str]()
        for name in changed:
            old, new = current.get(name), snapshot.get(name)
            if not self._matches(new):
                new = None
            if old or new:
                entries[name] = new
                if group := group_name_of(old):
                    joined[group] -= 1
                if group := group_name_of(new):
                    joined[group] += 1
        for name in manifests:
            if self._is_in_namespace(name):
                entries[name] = snapshot.manifests.get(name) or entries.get(name)
        for name in {*joined, *filter(self._members.__contains__, groups)}:
            entries[name] = snapshot.groups.get(name) if self._count_members(name, joined[name]) else None
        if (
            entries
            or (snapshot.status, snapshot.error) != (current.status, current.error)
            or not self.view.has_published
        ):
            self.view.stage(entries)
            self.view.publish(snapshot.revision, snapshot.status, snapshot.error)

    def _count_members(self, group: str, joined: int) -> int:
        if group not in self._members:
            self._dispatcher.attach(("group", group), self)
        count = self._members[group] = self._members[group] + joined
        if not count:
            del self._members[group]
            self._dispatcher.detach(("group", group), self)
        return count

    def _is_in_namespace(self, manifest: str) -> bool:
        return not self._scope or manifest.startswith(manifest_name(self._scope[0], ""))

    def _matches(self, verdict: Verdict | None) -> bool:
        if verdict is None or (self._scope and self._scope not in scopes_of(verdict.name)):
            return verdict is not None and not self._selector.narrows and self._is_in_namespace(verdict.name)
        return self._selector.shows(verdict)
