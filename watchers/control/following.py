"""Following a few workers, at a cost that the rest of the fleet doesn't raise."""

from collections.abc import Callable, Collection, Sequence

import anyio

from rollbook.discovery.errors import AccessDenied, EtcdError
from rollbook.discovery.etcd import Etcd, Link
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.format.keys import KINDS
from rollbook.discovery.registrar.worker_keys import keyspace

from ..fleet.entries import Entry, Verdict
from ..join.join import Join
from ..sources.listing import PER_TURN
from ..sources.reflector import Reflector
from .excerpt import read_spans


class Followed:
    """The named workers as they change, from `revision` on. `changed` is called after each change.

    Adapters are left out, and so are the members of a group that are not named. So a worker's lifecycle and mark
    can be told from here, but not whether it is routable.
    """

    def __init__(self, etcd: Etcd, names: Collection[str], revision: int, changed: Callable[[], None]) -> None:
        self.is_listed = self.is_wiped = False
        self.refusal: AccessDenied | None = None
        self._etcd, self._revision, self._changed = etcd, revision, changed
        self._reflector = Reflector(etcd)  # The connection's own has room for one follower of each scope.
        self._keys = keys = keyspace(etcd)
        self._own_keys = {keys.key(kind, name) for name in names for kind in KINDS}
        self._join = Join(keys)
        self._entries: dict[str, Entry | None] = {}
        self._written: dict[bytes, int] = {}
        self._backlog: list[pb.Event] = []
        self._is_following = False

    def get(self, name: str) -> Verdict | None:
        return entry if isinstance(entry := self._entries.get(name), Verdict) else None

    async def run(self) -> None:
        with self._reflector.feeding((), self):
            await self._reflector.run()

    async def follow(self, link: Link) -> None:
        await self._reflector.opened.wait()
        await self._list(link, self._written if self.is_listed else None)
        while True:
            await anyio.sleep(self._etcd.timing.audit_interval)  # Some etcd versions lose events.
            await self._list(link)

    def take(self, event: pb.Event) -> None:
        if event.kv.key in self._own_keys:
            self._backlog.append(event)

    def commit(self, revision: int) -> None:
        if self._is_following and self._backlog:
            self._apply_backlog()

    def confirm(self, when: float) -> None:
        pass

    def interrupt(self, error: EtcdError) -> None:
        self._is_following = False
        self._backlog.clear()
        if isinstance(error, AccessDenied) and not self.is_listed:
            self.refusal = error
            self._changed()

    async def _list(self, link: Link, known: dict[bytes, int] | None = None) -> None:
        """`known` is what an earlier link showed. Within one history of etcd, an old key is never news."""

        def consume(kvs: Sequence[pb.KeyValue]) -> None:
            for kv in kvs:
                join.set(kv.key, kv.value)
                written[kv.key] = kv.mod_revision

        self._is_following, join, written = False, Join(self._keys), dict[bytes, int]()
        revision = await read_spans(link, list(map(Span, self._own_keys)), consume)
        is_news = known is not None and any(self._revision >= at != known.get(key) for key, at in written.items())
        self.is_wiped |= is_news or revision < self._revision
        self._join, self._written, self._entries, self._revision = join, written, {}, revision
        self._is_following = self.is_listed = True
        self._apply_backlog()

    def _apply_backlog(self) -> None:
        listed = self._revision
        for event in self._backlog:
            if (kv := event.kv).mod_revision > listed:
                self._revision = self._written[kv.key] = kv.mod_revision
                self._join.set(kv.key, None if event.deleted else kv.value)
        self._backlog.clear()
        while not self._join.settled:
            self._entries |= self._join.settle(PER_TURN)
        self._changed()
