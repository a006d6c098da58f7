"""Reading no more of the fleet than a command needs."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.etcd import Etcd, Link, ops
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.etcd.scan import read_together, scan
from rollbook.discovery.format.keys import KINDS, Keyspace, Kind, Scope, parse_scope, split_name
from rollbook.discovery.format.membership import group_name
from rollbook.discovery.format.records import read_lifecycle
from rollbook.discovery.registrar.worker_keys import keyspace

from ..fleet.entries import Entry, address_of, group_name_of, names_of, namespace_of
from ..fleet.lookup import WorkerPattern
from ..fleet.snapshot import Snapshot
from ..join.join import Join
from ..sources.listing import PER_TURN, list_once
from .search import Search

# Reading a worker by its name costs several times its share of a list.
_MOST_BY_NAME = 1000
_NEIGHBOURS = 32, 256, 2048
# Other writers' keys may spell an endpoint that no scope can.
_NAME = re.compile(r"[^/\ud800-\udfff]+(\.[^/.\ud800-\udfff]+){2}/[0-9a-f]+")

Consumer = Callable[[Sequence[pb.KeyValue]], None]


class Excerpt:
    """Some of a scope's workers and manifests at one revision. It starts empty, and each `add_` method reads more.

    A worker is read with all its keys and all its group, so that it is judged as in a list of the whole scope.
    Where that is cheaper, the whole scope is listed instead. So `snapshot` may hold more than was asked for, and
    it is silent on whatever was not.
    """

    def __init__(self, link: Link, keys: Keyspace, scope: Scope) -> None:
        self.snapshot = Snapshot._of(0, (), scope)
        self.stored: dict[bytes, pb.KeyValue] = {}
        """The lifecycles and the marks."""
        self._link, self._keys, self._scope = link, keys, scope
        self._kept = keys.span("lifecycle", ())[0], keys.span("marks", ())[0]
        self._revision = 0
        self._join = Join(keys)
        self._entries: dict[str, Entry | None] = {}
        self._listed: Scope | None = None
        self._neighbours = list(_NEIGHBOURS)
        self._unread_groups: dict[Scope, dict[str, list[str]]] = {}  # Their members, by endpoint.

    async def list_whole(self, scope: Scope) -> None:
        """Start over with one list, which has its namespace's manifests too. Only `widen` adds to that."""
        self.stored, self._listed = {}, scope
        self.snapshot = await list_once(self._link, self._keys, scope, self._keep)

    async def add_workers(self, names: Collection[str]) -> None:
        unread = [name for name in names if name not in self._entries]
        if len(unread) > _MOST_BY_NAME and self._listed is None:
            await self.list_whole(self._scope)
        elif unread:
            await self._add(span for name in unread for span in _spans_between(self._keys, name, name))

    async def add_named(self, text: str) -> None:
        """All that `find_all` could take the text for. etcd has no index of ids or URLs, so those are searched for."""
        await self.add_workers([each for each in {text, text.strip()} if _NAME.fullmatch(each)])
        if self.snapshot.get(text):
            return
        meant, search = WorkerPattern(text), Search(text)
        if not search.is_possible:
            await self.list_whole(self._scope)
            return
        found = await self._search(("instances", "lifecycle"), search.finds)
        if search.is_for_id:
            found |= await self._search(("marks", "mdc"), search.finds_key, keys_only=True)
        await self.add_workers(found)
        if not any(meant.fits(each.name, address_of(each)) for each in self.snapshot.verdicts()):
            await self.add_marked_or_leaving()

    async def add_marked_or_leaving(self) -> None:
        """The workers that have a mark, are draining, or have left last words."""

        def fits(kv: pb.KeyValue) -> bool:
            value = kv.value
            return b"draining" in value or b"kept_mark" in value or b"last_words" in value or kv.key.startswith(marks)

        marks = self._keys.span("marks", ())[0]
        await self.add_workers(await self._search(("lifecycle", "marks"), fits))

    async def add_manifests(self) -> None:
        if self._listed is None:
            await self._scan([Span(*self._keys.span("manifests", self._scope[:1]))], self._take)

    async def add_budgets(self) -> None:
        """The manifests of whatever the workers that it has answer to."""
        if self._listed is None:
            models = {(namespace_of(each.name), name) for each in self.snapshot.verdicts() for name in names_of(each)}
            await self._add(Span(self._keys.manifest_key(*each)) for each in models)

    async def widen(self, around: Iterable[str]) -> bool:
        """Add workers of these ones' endpoints, more each time, and at last the whole scope. False after that."""
        if self._listed == self._scope:
            return False
        if self._listed is None and self._neighbours:
            await self._add_neighbours({split_name(name)[:3] for name in around}, self._neighbours.pop(0))
        else:
            await self.list_whole(self._scope)
        return True

    async def _add_neighbours(self, endpoints: Iterable[Scope], count: int) -> None:
        spans: list[Span] = []
        has_more = False
        for endpoint in endpoints:
            span = Span(*self._keys.span("instances", endpoint))
            page = await self._link.range(span, limit=count, revision=self._revision, keys_only=True)
            has_more |= page.more
            if names := self._names(page.kvs):
                spans += _spans_between(self._keys, min(names), max(names))
        if not has_more:
            self._neighbours.clear()
        await self._add(spans)

    async def _add(self, spans: Iterable[Span]) -> None:
        if self._listed is None:
            self._revision = await read_spans(self._link, list(spans), self._take, self._revision)
            self._settle()
            await self.add_workers(await self._unread_members())

    async def _unread_members(self) -> list[str]:
        """A group's members have no key in common, so all the lifecycles of its endpoint are read, once."""
        members: list[str] = []
        for each in self.snapshot.verdicts():
            if group := group_name_of(each):
                if (endpoint := split_name(each.name)[:3]) not in self._unread_groups:
                    self._unread_groups[endpoint] = await self._groups_of(endpoint)
                members += self._unread_groups[endpoint].pop(group, ())
        return members

    async def _groups_of(self, endpoint: Scope) -> dict[str, list[str]]:
        def note(kvs: Sequence[pb.KeyValue]) -> None:
            for kv in kvs:
                with suppress(InvalidInput):
                    if (place := read_lifecycle(kv.value).group) and (parsed := self._keys.parse(kv.key)):
                        groups.setdefault(group_name(parsed[1], place), []).append(parsed[1])

        groups: dict[str, list[str]] = {}
        await self._scan([Span(*self._keys.span("lifecycle", endpoint))], note)
        return groups

    async def _search(
        self, kinds: Iterable[Kind], fits: Callable[[pb.KeyValue], bool], keys_only: bool = False
    ) -> set[str]:
        """The workers with a record that fits. It parses none."""

        def note(kvs: Sequence[pb.KeyValue]) -> None:
            found.extend(filter(fits, kvs))

        found: list[pb.KeyValue] = []
        if self._listed is None:
            await self._scan([Span(*self._keys.span(kind, self._scope)) for kind in kinds], note, keys_only)
        return self._names(found)

    async def _scan(self, spans: Sequence[Span], consume: Consumer, keys_only: bool = False) -> None:
        self._revision = await scan(self._link, spans, consume, revision=self._revision, keys_only=keys_only)
        self._settle()

    def _names(self, kvs: Iterable[pb.KeyValue]) -> set[str]:
        return {parsed[1] for kv in kvs if (parsed := self._keys.parse(kv.key))}

    def _take(self, kvs: Sequence[pb.KeyValue]) -> None:
        for kv in kvs:
            self._join.set(kv.key, kv.value)
            self._keep(kv.key, kv)

    def _keep(self, key: bytes, kv: pb.KeyValue) -> None:
        if key.startswith(self._kept):
            self.stored[key] = kv

    def _settle(self) -> None:
        while not self._join.settled:
            self._entries |= self._join.settle(PER_TURN)
        self.snapshot = Snapshot._of(self._revision, filter(None, self._entries.values()), self._scope)


async def read_excerpt(etcd: Etcd, scope: str, add: Callable[[Excerpt], Awaitable[None]]) -> Snapshot:
    """Fresh, for decisions that must not rest on a watch that may be a moment behind."""

    async def read(link: Link) -> Snapshot:
        await add(excerpt := Excerpt(link, keyspace(etcd), parse_scope(scope)))
        return excerpt.snapshot

    return await etcd.attempt(read)


def _spans_between(keys: Keyspace, first: str, last: str) -> list[Span]:
    """Every key of these two workers of one endpoint, and of those between them."""
    return [Span(keys.key(kind, first), keys.key(kind, last) + b"0") for kind in KINDS]  # "0" follows "/".


async def read_spans(link: Link, spans: Sequence[Span], consume: Consumer, revision: int = 0) -> int:
    """As `scan`, for many spans that each hold few keys."""
    for start in range(0, len(spans), ops.MAX_OPS):
        requests = [ops.page(span, revision=revision) for span in spans[start : start + ops.MAX_OPS]]
        header, pages = await read_together(link, requests)
        revision = revision or header.revision
        consume([kv for page in pages for kv in page.kvs])
    return revision
