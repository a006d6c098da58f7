"""One worker's keys in etcd: reading them, and making them what they should be."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..errors import InvalidInput, NoSpace, TooLarge
from ..etcd import Etcd, Link, Settings, ops
from ..etcd import etcd_pb2 as pb
from ..etcd.ops import Span
from ..format.keys import Keyspace
from ..format.records import Lifecycle, Mark, read_lifecycle, read_mark
from ..format.stored_card import with_taints

T = TypeVar("T")


def keyspace(etcd: Etcd) -> Keyspace:
    return keyspace_of(etcd.settings)


def keyspace_of(settings: Settings) -> Keyspace:
    return Keyspace(settings.key_prefix.encode())


class WorkerKeys:
    """The keys as they were last read or written."""

    def __init__(self, keys: Keyspace, name: str) -> None:
        self.instance_key = keys.key("instances", name)
        self.lifecycle_key = keys.key("lifecycle", name)
        self.mark_key = keys.key("marks", name)
        self.card_key = keys.key("mdc", name)
        self.spans = (
            Span(self.instance_key),
            Span(self.lifecycle_key),
            Span(self.mark_key),
            Span(*keys.cards(name)),
        )
        self.stored: dict[bytes, pb.KeyValue] = {}
        self._read_at = 0
        self._written_at: set[int] = set()

    async def read(self, link: Link) -> None:
        reply = await link.txn(map(ops.get, self.spans))
        self.stored = {kv.key: kv for each in reply.replies for kv in each.range.kvs}
        self._read_at = reply.header.revision
        self._written_at.clear()

    def accounts_for(self, revision: int) -> bool:
        """Whether a change that a watch reported is already known. Ask once for each revision."""
        if revision in self._written_at:
            self._written_at = {each for each in self._written_at if each >= revision}
            return True
        return revision <= self._read_at

    @property
    def lifecycle(self) -> Lifecycle | None:
        return self._valid(self.lifecycle_key, read_lifecycle)

    @property
    def mark(self) -> Mark | None:
        return self._valid(self.mark_key, read_mark)

    def unchanged(self, *keys: bytes) -> list[pb.Guard]:
        return [ops.unchanged(key, self.stored.get(key)) for key in keys]

    async def write(self, link: Link, records: dict[bytes, bytes], lease: int, *, for_dynamo: bool) -> bool:
        """Store exactly `records`, under the lease. False if the owner or the mark changed meanwhile."""
        surplus = [key for key in self.stored if key not in records and key != self.mark_key]
        surplus.sort(key=lambda key: key != self.instance_key)
        puts = [
            ops.put(key, value, lease)
            for key, value in records.items()
            if (kv := self.stored.get(key)) is None or kv.lease != lease or kv.value != value
        ]
        deletes = [ops.delete(Span(key)) for key in surplus]
        # A running Dynamo watcher takes a changed card only after the old one is deleted.
        retired = [ops.delete(Span(op.put.key)) for op in puts if for_dynamo and self._replaces_card(op.put)]
        if retired:  # With a put, so that a full etcd refuses this too, and the old card stays.
            retired.insert(0, ops.put(self.lifecycle_key, records[self.lifecycle_key], lease))
        try:
            for step in (retired, deletes[:1] + puts + deletes[1:]):
                for batch in ops.batches(step):
                    if not await self._commit(link, batch):
                        return False
        except NoSpace:
            # A full etcd still takes plain deletes, so a worker can always stop its traffic.
            if self.instance_key in surplus and self.stored[self.instance_key].lease == lease:
                await link.delete(Span(self.instance_key))
            raise
        return True

    async def remove(self, link: Link, lease: int) -> None:
        """Delete the keys, if they are still the lease's.

        The lifecycle goes first, while an expiring lease deletes in key order. That is how watchers tell
        a worker that signed off from one that was lost.
        """
        instance, lifecycle, _, cards = self.spans
        await link.txn(map(ops.delete, (lifecycle, instance, cards)), [ops.leased(self.lifecycle_key, lease)])

    async def _commit(self, link: Link, batch: list[pb.Op]) -> bool:
        try:
            reply = await link.txn(batch, self.unchanged(self.lifecycle_key, self.mark_key))
        except TooLarge as error:
            raise TooLarge(f"{error}: {sum(op.ByteSize() for op in batch):,} bytes") from None
        if reply.succeeded:
            revision = reply.header.revision
            self._written_at.add(revision)
            for op in batch:
                if key := op.put.key:
                    self.stored[key] = pb.KeyValue(
                        key=key, value=op.put.value, lease=op.put.lease, mod_revision=revision
                    )
                else:
                    del self.stored[op.delete.key]
        return reply.succeeded

    def _replaces_card(self, put: pb.Put) -> bool:
        if not put.key.startswith(self.card_key) or put.key not in self.stored:
            return False
        try:
            return with_taints(self.stored[put.key].value, ()) != with_taints(put.value, ())
        except InvalidInput:
            return True

    def _valid(self, key: bytes, read: Callable[[bytes], T]) -> T | None:
        with suppress(KeyError, InvalidInput):
            return read(self.stored[key].value)
        return None
