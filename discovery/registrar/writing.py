"""Turning a worker's stored keys into the desired ones, so that readers see the change whole.

One transaction does it where etcd takes one that large. Otherwise only adapters make it large, and they are moved
out of sight: new ones are stored while the lifecycle hides them, one transaction changes all that readers see, and
the old ones, now hidden in turn, are deleted. Any prefix of these steps is a sound state, and one to start again from.
"""

from collections.abc import Iterable, Iterator

from ..errors import InvalidInput, TooLarge
from ..etcd import Link, ops
from ..etcd import etcd_pb2 as pb
from ..etcd.failures import TooManyOps
from ..etcd.ops import Span
from ..format.notes import adapter_digest, hidden_adapters, with_note
from ..format.stored_card import with_taints
from .worker_keys import WorkerKeys

KeyValues = dict[bytes, bytes]


class Writer:
    """Writes one worker's keys, each transaction only while the lifecycle and the mark are as they were read.

    etcd doesn't tell its limits, so they are learnt from its refusals.
    """

    def __init__(self, keys: WorkerKeys) -> None:
        self._keys = keys
        self._most_ops = self._most_bytes = ops.MAX_BATCH_BYTES

    async def write(self, link: Link, records: KeyValues, lease: int, *, for_dynamo: bool) -> bool:
        """Store exactly `records`, under the lease. False if the keys must be read, and this called, again."""
        for batch in self._transactions(records, lease, for_dynamo):
            try:
                if batch and not await self._keys.commit(link, batch):
                    return False
            except TooLarge as error:
                self._lower_limits(batch, error)
                return False
        return True

    def _transactions(self, records: KeyValues, lease: int, for_dynamo: bool) -> Iterator[list[pb.Op]]:
        """Each is planned once the one before is stored."""
        keys = self._keys
        if for_dynamo and (retired := [key for key, value in records.items() if self._replaces_card(key, value)]):
            # A running Dynamo watcher takes a changed card only after the old one is deleted. The put makes a
            # full etcd refuse this too, so that the old card stays.
            put = ops.put(keys.lifecycle_key, records[keys.lifecycle_key], lease)
            yield from self._batches([put, *self._deletes(retired)])
        leaving = [key for key in keys.stored if key not in records and key != keys.mark_key]
        whole = self._batches(self._changes(records, leaving, lease))
        first = next(whole, [])
        if next(whole, None) is None:
            yield first
            return
        adapters = {key: value for key, value in records.items() if keys.is_adapter(key)}
        old_adapters = list(filter(keys.is_adapter, leaving))
        yield self._hiding([key for key in adapters if key not in keys.stored], records, lease)
        yield from self._batches(self._changes(adapters, (), lease))
        lifecycle = with_note(records[keys.lifecycle_key], "hidden_adapters", self._digests(old_adapters))
        switched = [key for key in leaving if not keys.is_adapter(key)]
        yield self._changes(records | {keys.lifecycle_key: lifecycle}, switched, lease)
        yield from self._batches(self._deletes(old_adapters))
        yield self._changes(records, (), lease)

    def _hiding(self, coming: list[bytes], records: KeyValues, lease: int) -> list[pb.Op]:
        """What keeps readers from seeing the adapters that are about to be stored."""
        keys = self._keys
        stored = keys.stored.get(keys.lifecycle_key)
        if stored and stored.lease == lease and keys.lifecycle:
            hidden = hidden_adapters(stored.value) | self._digests(coming)
            return self._changes({keys.lifecycle_key: with_note(stored.value, "hidden_adapters", hidden)}, (), lease)
        if stored or keys.card_key in keys.stored:
            # A predecessor's keys can end with its lease at any moment, so it is taken out of the view first.
            claim = {keys.lifecycle_key: records[keys.lifecycle_key]}
            return self._changes(claim, (keys.instance_key, keys.card_key), lease)
        return []  # With no base card, no adapter counts.

    def _changes(self, records: KeyValues, leaving: Iterable[bytes], lease: int) -> list[pb.Op]:
        """Dynamo takes events one by one, so an instance goes before all else."""
        keys = self._keys
        puts = [
            ops.put(key, value, lease)
            for key, value in records.items()
            if (kv := keys.stored.get(key)) is None or kv.lease != lease or kv.value != value
        ]
        deletes = self._deletes(sorted(leaving, key=lambda key: key != keys.instance_key))
        return deletes[:1] + puts + deletes[1:]

    def _deletes(self, leaving: Iterable[bytes]) -> list[pb.Op]:
        return [ops.delete(Span(key)) for key in leaving if key in self._keys.stored]

    def _batches(self, writes: list[pb.Op]) -> Iterator[list[pb.Op]]:
        return ops.batches(writes, self._most_ops, self._most_bytes)

    def _digests(self, adapter_keys: Iterable[bytes]) -> frozenset[str]:
        start = len(self._keys.card_key) + 1
        return frozenset(adapter_digest(key[start:].decode("latin-1")) for key in adapter_keys)

    def _replaces_card(self, key: bytes, value: bytes) -> bool:
        stored = self._keys.stored.get(key)
        if stored is None or stored.value == value or not key.startswith(self._keys.card_key):
            return False
        try:
            return with_taints(stored.value, ()) != with_taints(value, ())
        except InvalidInput:
            return True

    def _lower_limits(self, refused: list[pb.Op], error: TooLarge) -> None:
        """Raises if the transaction can't be split."""
        size = sum(op.ByteSize() for op in refused)
        if len(refused) == 1 or not any(self._keys.is_adapter(op.put.key or op.delete.key) for op in refused):
            raise TooLarge(f"{error}: {size:,} bytes in {len(refused)} operations") from None
        if isinstance(error, TooManyOps):
            self._most_ops = len(refused) // 2
        else:
            self._most_bytes = size // 2
