"""One scope of etcd, kept joined."""

import asyncio
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from enum import Enum, auto

import anyio
from anyio.lowlevel import checkpoint

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.telemetry import log, meter, tracer
from rollbook.discovery.errors import Compacted, EtcdError
from rollbook.discovery.etcd import Etcd, Link
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.scan import scan
from rollbook.discovery.format.frontends import Frontend, FrontendRecord
from rollbook.discovery.format.keys import Scope, format_scope
from rollbook.discovery.format.records import FORMAT
from rollbook.discovery.frontends.announcer import announced
from rollbook.discovery.registrar.worker_keys import keyspace

from ..join.join import Join
from .listing import PER_TURN, spans_of
from .reflector import Reflector
from .replica import Replica
from .wipe_grace import Continuity

# A large scope is audited less often, so that a watcher's load on etcd has a bound.
_AUDITED_KEYS_PER_SECOND = 200

_lists = meter.create_counter("rollbook.watch.lists", "{list}", "Lists of a scope, by cause")

KeyRevisions = dict[int, int]
"""The revision of each key, by the key's hash, which takes a third of the key's memory."""


class Phase(Enum):
    CUT_OFF = auto()
    """There is no watch. The last view stands, as stale."""
    LISTING = auto()
    """The watch is opening or open, and its events wait in the backlog until the list is in."""
    FOLLOWING = auto()
    """Events are applied as they come."""


class Mirror(Replica):
    """Lists a scope whenever the reflector's watch opens, and then applies that watch's events.

    Each snapshot is the join of the scope's keys at its revision. The mirror lists again when an audit finds
    that etcd has lost an event, or when a caller needs proof of a revision that no event has shown.
    """

    def __init__(self, etcd: Etcd, scope: Scope) -> None:
        super().__init__(etcd.timing, scope)
        self._etcd = etcd
        self._scope = scope
        self._keys = keyspace(etcd)
        self._phase = Phase.CUT_OFF
        self._join = Join(self._keys)
        self._ledger: KeyRevisions = {}
        self._backlog: deque[pb.Event] = deque()
        self._list_wanted = asyncio.Event()

    @property
    def applied_revision(self) -> int:
        return max(self._applied, self._reflector.revision) if self._phase is Phase.FOLLOWING else self._applied

    @property
    def unmarked_by(self) -> Mapping[str, str]:
        return self._join.unmarked_by

    def written_at(self, key: bytes) -> int:
        """The revision of a key of the scope; 0 if there is none."""
        return self._ledger.get(hash(key), 0)

    async def prove_current(self, revision: int) -> None:
        """Wait until etcd has confirmed the view anew, and it has applied `revision`; or until it is stale.

        A view that is then live and short of the revision is from another history of etcd.
        """

        def is_stale() -> bool:
            return self.view.current.status != "live"

        asked = time.monotonic()
        self._reflector.confirm_soon()
        await self._progress.until(lambda: self._confirmed >= asked or is_stale())
        if not is_stale() and self.applied_revision < revision <= self._reflector.head:
            self._list_wanted.set()
            await self._progress.until(lambda: self.applied_revision >= revision or is_stale())

    @asynccontextmanager
    async def announcing(self, describe: Callable[[], Frontend], news: Latest[None]) -> AsyncIterator[None]:
        async with announced(self._etcd, lambda: FrontendRecord(format=FORMAT, frontends=(describe(),)), news) as me:
            # A drain that began too early to see the record has its cordon in the view after this.
            if self.view.current.status == "live" and await me.flush():
                await self.prove_current(0)
            yield

    async def run(self) -> None:
        async with self._etcd.services.share(Reflector, self._etcd) as self._reflector:
            with self._reflector.feeding(self._scope, self), self._running():
                try:
                    await anyio.sleep_forever()
                finally:
                    self._enter(Phase.CUT_OFF)

    async def follow(self, link: Link) -> None:
        await self._list(link, "reconnect" if self.view.has_published else "start")
        while True:
            pause = max(self._timing.audit_interval, len(self._ledger) / _AUDITED_KEYS_PER_SECOND)
            with anyio.move_on_after(pause * random.uniform(0.5, 1)):
                await self._list_wanted.wait()
            if self._list_wanted.is_set():
                await self._list(link, "demand")
            elif not await self._passes_audit(link):
                log.warning("the view differs from etcd, which has lost an event or is lagging; listing again")
                await self._list(link, "audit")

    def take(self, event: pb.Event) -> None:
        if self._phase is Phase.FOLLOWING:
            _apply(event, self._applied, self._join, self._ledger)
        elif self._phase is Phase.LISTING:
            self._backlog.append(event)

    def commit(self, revision: int) -> None:
        if self._phase is Phase.FOLLOWING and revision > self._applied:
            self._applied = revision
            while not self._join.settled:
                self._stage(self._join.settle(PER_TURN))
            self._publish(revision)
            if self._join.calls_roll:
                self._call_roll(revision)

    def confirm(self, when: float) -> None:
        if self._phase is Phase.FOLLOWING:
            super().confirm(when)
            self._review()

    def interrupt(self, error: EtcdError) -> None:
        self._enter(Phase.CUT_OFF)
        self._interrupt(error)
        self._give_up_waiting(error)

    def _enter(self, phase: Phase) -> None:
        self._applied, self._phase = self.applied_revision, phase
        self._backlog.clear()

    async def _list(self, link: Link, cause: str) -> None:
        self._enter(Phase.LISTING)
        _lists.add(1, {"cause": cause})
        async with self._reflector.list_slots:
            with tracer.start_as_current_span("rollbook.list", attributes={"scope": format_scope(self._scope)}):
                self._list_wanted.clear()
                asked = time.monotonic()
                join, ledger, listed = await self._read(link)
        history = self._history_of(ledger, listed) if cause == "reconnect" else "same"
        await checkpoint()
        self._begin_list()
        revision, backlog = listed, self._backlog
        while backlog or not join.settled:
            await checkpoint()
            for _ in range(min(len(backlog), PER_TURN)):
                revision = max(revision, backlog[0].kv.mod_revision)
                _apply(backlog.popleft(), listed, join, ledger)
            if not backlog:
                self._stage(join.settle(PER_TURN))
        self._join, self._ledger, self.lost = join, ledger, join.lost
        self._applied, self._phase = revision, Phase.FOLLOWING
        super().confirm(max(asked, self._reflector.confirmed))
        self._publish(revision, history)
        self._call_roll(revision)

    def _call_roll(self, revision: int) -> None:
        self._join.calls_roll = False
        self.roll_call.set(revision)

    async def _read(self, link: Link) -> tuple[Join, KeyRevisions, int]:
        def consume(kvs: Sequence[pb.KeyValue]) -> None:
            for kv in kvs:
                join.set(key := kv.key, kv.value)
                ledger[hash(key)] = kv.mod_revision

        while True:
            join, ledger = Join(self._keys), KeyRevisions()
            vet = None if self._reflector.opened.is_set() else self._reflector.vet_early_list
            with suppress(Compacted):
                return join, ledger, await scan(link, spans_of(self._keys, self._scope), consume, vet=vet)

    def _history_of(self, ledger: KeyRevisions, revision: int) -> Continuity:
        """Within one history the revision never falls, and an old key is never news."""
        applied, known = self._applied, self._ledger
        if not known:  # As after a start from the cache, which has no keys.
            return "new" if revision < applied else "unknown"
        is_news = (written <= applied and known.get(key) != written for key, written in ledger.items())
        return "new" if revision < applied or any(is_news) else "unknown"

    async def _passes_audit(self, link: Link) -> bool:
        """Compare keys and revisions, without values. Some etcd versions lose watch events."""
        asked = time.monotonic()
        await self._progress.until(lambda: self._confirmed >= asked)  # So the events up to the head have arrived.
        believed, stored = self._ledger.copy(), KeyRevisions()
        try:
            await scan(
                link,
                spans_of(self._keys, self._scope),
                lambda kvs: stored.update((hash(kv.key), kv.mod_revision) for kv in kvs),
                revision=max(self._reflector.head, self.applied_revision),
                keys_only=True,
            )
        except Compacted:
            return True
        return stored == believed


def _apply(event: pb.Event, after: int, join: Join, ledger: KeyRevisions) -> None:
    kv = event.kv
    if kv.mod_revision > after:  # The list may be ahead of the watch.
        key = kv.key
        if event.deleted:
            ledger.pop(hash(key), None)
            join.set(key, None)
        else:
            ledger[hash(key)] = kv.mod_revision
            join.set(key, kv.value)
