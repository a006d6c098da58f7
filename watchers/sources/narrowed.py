"""Views of only the workers that a scope and a selector match, routable or not, and of their groups."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager

import anyio

from rollbook.discovery._support.services import Services
from rollbook.discovery.format.keys import Scope, scopes_of

from ..fleet.entries import Entry, Verdict, as_worker, group_name
from ..fleet.index import matching
from ..fleet.selector import Facet, Selector, facets
from ..fleet.snapshot import Snapshot
from .publisher import Publisher

Concern = Facet | tuple[Scope]
"""Something that every worker of a narrowed view has: its first required facet, or else its scope."""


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
    """Hands each change only to the views that it can concern, so that a thousand cost little more than one."""

    def __init__(self, parent: Publisher) -> None:
        self.parent = parent
        self.seen = parent.current
        self.followers: dict[Concern, set[Narrowed]] = {}

    async def run(self) -> None:
        with self.parent.listening(self.dispatch):
            self.dispatch(self.parent.current)
            await anyio.sleep_forever()

    def dispatch(self, snapshot: Snapshot) -> None:
        older, self.seen = self.seen, snapshot
        changes = snapshot.changes_since(older)
        due: defaultdict[Narrowed, set[str]] = defaultdict(set)
        if snapshot.status != older.status:
            due.update((each, set()) for followers in self.followers.values() for each in followers)
        for name in changes.entries():
            for side in (older, snapshot):
                for member in side.groups[name].members if name in side.groups else (name,):
                    for concern in _concerns(side.get(member)):
                        for follower in self.followers.get(concern, ()):
                            due[follower].add(name)
        for follower, names in due.items():
            follower.follow(snapshot, names - changes.groups.keys(), names & changes.groups.keys())


def _concerns(verdict: Verdict | None) -> Iterator[Concern]:
    if verdict:
        yield from zip(scopes_of(verdict.name))
        if worker := as_worker(verdict):
            yield from facets(worker)


class Narrowed:
    def __init__(self, dispatcher: Dispatcher, scope: Scope, selector: Selector) -> None:
        self.view = Publisher(dispatcher.parent.upstream)
        self._followers = dispatcher.followers
        self._scope, self._selector = scope, selector
        self._concern: Concern = selector.required[0] if selector.required else (scope,)
        self._followers.setdefault(self._concern, set()).add(self)
        snapshot = dispatcher.seen
        self.follow(snapshot, [*matching(snapshot, selector), *snapshot.excluded], ())

    async def run(self) -> None:
        try:
            await anyio.sleep_forever()
        finally:
            self.view.close()
            self._followers[self._concern].remove(self)
            if not self._followers[self._concern]:
                del self._followers[self._concern]

    def follow(self, snapshot: Snapshot, changed: Iterable[str], changed_groups: Iterable[str]) -> None:
        entries: dict[str, Entry | None] = {}
        groups = set(changed_groups)
        for name in changed:
            verdict = snapshot.get(name)
            if self._matches(verdict):
                entries[name] = verdict
            elif self.view.current.get(name):
                entries[name] = None
            else:
                continue
            if verdict and verdict.lifecycle and verdict.lifecycle.group:
                groups.add(group_name(name, verdict.lifecycle.group))
        for name in groups:
            group = snapshot.groups.get(name)
            wanted = group and any(self._matches(snapshot.get(member)) for member in group.members)
            entries[name] = group if wanted else None
        if entries or snapshot.status != self.view.current.status or not self.view.synced:
            self.view.stage(entries)
            self.view.publish(snapshot.revision, snapshot.status, snapshot.error)

    def _matches(self, verdict: Verdict | None) -> bool:
        if verdict is None or (self._scope and self._scope not in scopes_of(verdict.name)):
            return False
        worker = as_worker(verdict)
        return self._selector.matches(worker) if worker else not self._selector.narrows
