"""One worker's keys in etcd: reading them, and changing them under a guard."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ..errors import Compacted, InvalidInput
from ..etcd import Etcd, Link, Settings, ops
from ..etcd import etcd_pb2 as pb
from ..etcd.ops import Span
from ..etcd.scan import read_together
from ..format.keys import Keyspace
from ..format.notes import KeptMark, holds_no_worker, kept_mark
from ..format.records import LastWords, Lifecycle, Mark, read_lifecycle, read_mark

T = TypeVar("T")

_PAGE = 256


def keyspace(etcd: Etcd) -> Keyspace:
    return keyspace_of(etcd.settings)


def keyspace_of(settings: Settings) -> Keyspace:
    return Keyspace(settings.key_prefix.encode())


class Seen(NamedTuple):
    """A record as one etcd had it."""

    record: pb.KeyValue
    cluster_id: int


class WorkerKeys:
    """One worker's keys, as this process last read or wrote them.

    `stored` may be out of date at any time, so a write that rests on it is guarded by `unchanged`.
    """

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
        self.read_at = self.cluster_id = 0
        self._written_at: set[int] = set()

    async def read(self, link: Link) -> None:
        """All at one revision."""
        header, pages = await read_together(link, list(map(ops.page, self.spans)))
        self.stored = {kv.key: kv for page in pages for kv in page.kvs}
        self.read_at, self.cluster_id = header.revision, header.cluster_id
        self._written_at.clear()

    def accounts_for(self, revision: int) -> bool:
        """Whether a change that a watch reported is already known. Ask once for each revision."""
        if revision in self._written_at:
            self._written_at = {each for each in self._written_at if each >= revision}
            return True
        return revision <= self.read_at

    @property
    def lifecycle(self) -> Lifecycle | None:
        found = self._valid(self.lifecycle_key, read_lifecycle)
        return None if found and holds_no_worker(found, self.kept) else found

    @property
    def left_behind(self) -> LastWords | None:
        """What the lifecycle's key holds in place of a worker that crashed."""
        found = self._valid(self.lifecycle_key, read_lifecycle)
        return found.left_behind if found else None

    @property
    def mark(self) -> Mark | None:
        return self._valid(self.mark_key, read_mark)

    @property
    def kept(self) -> KeptMark | None:
        return self._valid(self.lifecycle_key, kept_mark)

    def seen(self, key: bytes) -> Seen | None:
        return Seen(self.stored[key], self.cluster_id) if key in self.stored else None

    async def history_lacks(self, link: Link, seen: Seen) -> bool | None:
        """Whether a wipe or a restore has lost the record, as of the last `read`. None if a compaction hides that."""
        record = seen.record
        if self.read_at < record.mod_revision or self.cluster_id != seen.cluster_id:
            return True
        with suppress(Compacted):
            then = (await link.range(Span(record.key), revision=record.mod_revision)).kvs
            return [(each.mod_revision, each.value) for each in then] != [(record.mod_revision, record.value)]
        return None

    def unchanged(self, *keys: bytes) -> list[pb.Guard]:
        return [ops.unchanged(key, self.stored.get(key)) for key in keys]

    def is_adapter(self, key: bytes) -> bool:
        return key != self.card_key and key.startswith(self.card_key)

    async def commit(self, link: Link, batch: list[pb.Op]) -> bool:
        """Put and delete single keys at one revision. False if the lifecycle or the mark changed meanwhile."""
        reply = await link.txn(ops.nested(batch), self.unchanged(self.lifecycle_key, self.mark_key))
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

    async def delete_alone(self, link: Link, key: bytes, lease: int) -> None:
        """Delete the key if it was read as the lease's, by the one write that a full etcd always takes."""
        if (kv := self.stored.get(key)) and kv.lease == lease:
            await link.delete(Span(key))

    async def remove(self, link: Link, lease: int) -> None:
        """Delete the keys, if they are still the lease's.

        An expiring lease deletes in key order, and this in the reverse. That is how watchers tell a worker that
        signed off from one that was lost.
        """
        instance, lifecycle, _, cards = self.spans
        await link.txn(map(ops.delete, (cards, lifecycle, instance)), [ops.leased(self.lifecycle_key, lease)])

    async def leave_behind(self, link: Link, lease: int, record: bytes, new_lease: int = 0) -> bool:
        """Put a lifecycle that is no worker's in place of the keys, if they are still the lease's."""
        instance, _, _, cards = self.spans
        writes = ops.put(self.lifecycle_key, record, new_lease), ops.delete(instance), ops.delete(cards)
        return (await link.txn(writes, [ops.leased(self.lifecycle_key, lease)])).succeeded

    async def endpoint_lifecycles(self, link: Link, after: bytes = b"", keys_only: bool = False) -> pb.RangeReply:
        """One page of those of the worker's endpoint, its own included."""
        endpoint = self.lifecycle_key.rpartition(b"/")[0]
        span = Span(after + b"\0" if after else endpoint + b"/", endpoint + b"0")
        return await link.range(span, limit=_PAGE, keys_only=keys_only)

    def _valid(self, key: bytes, read: Callable[[bytes], T]) -> T | None:
        with suppress(KeyError, InvalidInput):
            return read(self.stored[key].value)
        return None
