"""A view of only the workers that a scope and a selector match, routable or not, and of their groups."""

from collections.abc import Iterable

import anyio

from rollbook.discovery.keys import Scope, in_scope

from .entries import Entry, Verdict, as_worker, group_name
from .index import matching
from .selector import Selector
from .snapshot import Snapshot
from .view import View


class Narrowed:
    def __init__(self, parent: View, scope: Scope, selector: Selector) -> None:
        self.view = View(parent.upstream)
        self._parent = parent
        self._scope = scope
        self._selector = selector
        self._seen = parent.current
        self._publish(self._seen, [*matching(self._seen, selector), *self._seen.excluded], ())

    async def run(self) -> None:
        with self._parent.listening(self._follow):
            self._follow(self._parent.current)
            await anyio.sleep_forever()

    def _follow(self, snapshot: Snapshot) -> None:
        older, self._seen = self._seen, snapshot
        changes = self._parent.changes_since(older)
        names = changes.entries().keys() - changes.groups.keys()
        self._publish(snapshot, names, changes.groups)

    def _publish(self, snapshot: Snapshot, changed: Iterable[str], changed_groups: Iterable[str]) -> None:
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
        if verdict is None or (self._scope and not in_scope(verdict.name, self._scope)):
            return False
        worker = as_worker(verdict)
        return self._selector.matches(worker) if worker else not self._selector.narrows
