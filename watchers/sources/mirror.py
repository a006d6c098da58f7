"""One scope of etcd, kept joined: it lists, applies the reflector's events, and audits the result."""

import random
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing

import anyio
from anyio.lowlevel import checkpoint

from rollbook.discovery._support.telemetry import log, meter, tracer
from rollbook.discovery.errors import Compacted, EtcdError
from rollbook.discovery.etcd import Etcd, Link
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.etcd.scan import scan
from rollbook.discovery.format.keys import KINDS, Scope
from rollbook.discovery.registrar.worker_keys import keyspace

from ..join.join import Join
from ..monitoring.gauges import gauged
from . import wipe_grace
from .publisher import Publisher
from .reflector import HEARTBEAT, Reflector

AUDIT_SECONDS = 60.0
# A large scope is audited less often, so that a watcher's load on etcd has a bound.
_AUDITED_KEYS_PER_SECOND = 200
_PER_TURN = 500

_lists = meter.create_counter("rollbook.watch.lists", "{list}", "Lists of a scope, by cause")

Ledger = dict[int, int]
"""The revision of each key, by the key's hash, which takes a third of the key's memory."""


class Mirror:
    def __init__(self, etcd: Etcd, scope: Scope) -> None:
        self.view = Publisher()
        self._etcd = etcd
        self._scope = scope
        self._keys = keyspace(etcd)
        self._spans = [Span(*self._keys.span(kind, scope)) for kind in KINDS]
        self._join = Join(self._keys)
        self._ledger: Ledger = {}
        self._revision = 0
        self._held_until = 0.0
        self._backlog: deque[pb.Event] | None = deque()  # None while events are applied as they come.

    async def run(self) -> None:
        async with self._etcd.services.share(Reflector, self._etcd) as self._reflector:
            with self._reflector.feeding(self._scope, self), gauged(".".join(self._scope), self.view):
                with closing(self.view):
                    await anyio.sleep_forever()

    async def follow(self, link: Link) -> None:
        cause = "reconnect" if self.view.synced else "start"
        while True:
            await self._list(link, cause)
            if self._join.held:
                await anyio.sleep_until(self._held_until)
                self._release()
            while await self._passes_audit(link):
                pass
            log.warning("the view differs from etcd, which has lost an event or is lagging; listing again")
            cause = "audit"

    def take(self, event: pb.Event) -> None:
        if self._backlog is not None:
            self._backlog.append(event)
        else:
            _apply(event, self._revision, self._join, self._ledger)

    def commit(self, revision: int) -> None:
        if self._backlog is None and revision > self._revision:
            self._settle_and_publish(revision)

    def confirm(self, when: float) -> None:
        if self._backlog is None:
            self.view.upstream.confirmed_at = when

    def interrupt(self, error: EtcdError) -> None:
        self._backlog = deque()
        self.view.interrupt(error)

    async def _list(self, link: Link, cause: str) -> None:
        backlog = self._backlog = deque()
        _lists.add(1, {"cause": cause})
        async with self._reflector.list_slots:
            with tracer.start_as_current_span("rollbook.list", attributes={"scope": ".".join(self._scope)}):
                asked = time.time()
                join, ledger, revision = await self._read(link)
        join.succeed(self._join)
        join.hold(self._join, await self._missing(join, ledger, revision, link_is_new=cause == "reconnect"))
        self._held_until = wipe_grace.hold_deadline(self._held_until, self._join.held.keys(), join.held.keys())
        await self._catch_up(join, ledger, revision, backlog)
        self.confirm(asked)

    async def _read(self, link: Link) -> tuple[Join, Ledger, int]:
        def consume(kvs: Sequence[pb.KeyValue]) -> None:
            for kv in kvs:
                key = kv.key
                ledger[hash(key)] = kv.mod_revision
                join.set(key, kv.value)

        while True:
            join, ledger = Join(self._keys), Ledger()
            try:
                return join, ledger, await scan(link, self._spans, consume)
            except Compacted:
                continue

    async def _missing(self, join: Join, ledger: Ledger, revision: int, link_is_new: bool) -> list[str]:
        """The workers to keep though the list lacks them, because etcd seems to have lost its data."""
        known = self.view.current
        missing = []
        for count, name in enumerate(known.workers, 1):
            if join.lacks(name):
                missing.append(name)
            if count % (4 * _PER_TURN) == 0:
                await checkpoint()
        if not missing and not known.groups:
            return []
        # Within one history the revision never falls, and an old key is never news.
        rewritten = revision < self._revision or any(
            written <= self._revision and self._ledger.get(key) != written for key, written in ledger.items()
        )
        lost = link_is_new and (rewritten or wipe_grace.looks_wiped(len(missing), len(known.workers)))
        headless = (name for group in known.groups.values() if group.ready for name in group.members)
        candidates = {*missing, *filter(join.lacks, headless)}
        return [name for name in candidates if lost or name in self._join.held]

    def _release(self) -> None:
        """Drop the workers that have not returned."""
        self._join.release()
        self._settle_and_publish(self._revision)

    async def _catch_up(self, join: Join, ledger: Ledger, listed: int, backlog: deque[pb.Event]) -> None:
        """Settle the join in short turns, take in the events that came meanwhile, and publish once."""
        revision = listed
        while backlog or not join.settled:
            await checkpoint()
            for _ in range(min(len(backlog), _PER_TURN)):
                revision = max(revision, backlog[0].kv.mod_revision)
                _apply(backlog.popleft(), listed, join, ledger)
            if not backlog:
                self.view.stage(join.settle(_PER_TURN))
        self._join, self._ledger, self._backlog = join, ledger, None
        self._settle_and_publish(revision)

    def _settle_and_publish(self, revision: int) -> None:
        while not self._join.settled:
            self.view.stage(self._join.settle(_PER_TURN))
        self._revision = revision
        self.view.upstream.signed_off = self._join.signed_off
        self.view.publish(revision)
        self._join.signed_off.clear()

    async def _passes_audit(self, link: Link) -> bool:
        """Compare keys and revisions, without values. Some etcd versions lose watch events."""
        pause = max(AUDIT_SECONDS, len(self._ledger) / _AUDITED_KEYS_PER_SECOND)
        await anyio.sleep(pause * random.uniform(0.5, 1))
        head = await link.revision(self._spans[0].start)
        await anyio.sleep(min(pause, HEARTBEAT))  # Time for the events up to the head to arrive.
        believed, stored = self._ledger.copy(), Ledger()
        try:
            await scan(
                link,
                self._spans,
                lambda kvs: stored.update((hash(kv.key), kv.mod_revision) for kv in kvs),
                revision=max(head, self._revision),
                keys_only=True,
            )
        except Compacted:
            return True
        return stored == believed


def _apply(event: pb.Event, after: int, join: Join, ledger: Ledger) -> None:
    kv = event.kv
    if kv.mod_revision > after:  # The list may be ahead of the watch.
        key = kv.key
        if event.deleted:
            ledger.pop(hash(key), None)
            join.set(key, None)
        else:
            ledger[hash(key)] = kv.mod_revision
            join.set(key, kv.value)
