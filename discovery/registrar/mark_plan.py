"""The writes that an edit of a worker's mark takes. It does no I/O.

They also make the worker's card and instance agree with the mark, since a Dynamo worker doesn't know of marks, and
Dynamo's frontends don't read them. They put no new key on such a worker's lease: etcd may refuse to renew a lease that
holds a key which the worker's role doesn't cover.
"""

import time
from collections.abc import Callable

from msgspec.structs import replace

from ..errors import InvalidInput, UnknownWorker
from ..etcd import etcd_pb2 as pb
from ..etcd import ops
from ..etcd.ops import Span
from ..format.holds import UNMARKED, intent, is_blank, without_expired
from ..format.mark_record import mark_record
from ..format.notes import effective_mark
from ..format.placeholder import parked_instance, placeholder_for, twin_key
from ..format.records import Mark, instance_record, read_base_card, unknown_fields
from ..format.stored_card import with_taints
from ..format.taints import RESERVED_PREFIX
from .desired import takes_traffic
from .worker_keys import WorkerKeys

Edit = Callable[[Mark], Mark]
"""It must give the same result when it is applied twice."""


def clear(mark: Mark) -> Mark:
    return replace(UNMARKED, absorbed=mark.absorbed)


class ParsedKeys:
    """One worker's keys as they were read, each parsed once."""

    def __init__(self, name: str, keys: WorkerKeys) -> None:
        self.name, self.keys = name, keys
        self.mark, self.kept, self.lifecycle = keys.mark, keys.kept, keys.lifecycle
        holds_no_worker = not self.lifecycle and (self.kept or keys.left_behind)
        own = None if holds_no_worker else keys.stored.get(keys.lifecycle_key)
        self.owner = own or keys.stored.get(keys.card_key) or keys.stored.get(keys.instance_key)
        """A key that shows that the worker is there."""


class MarkPlan:
    """The writes that turn a worker's keys, as they were read, into what the edited mark asks for."""

    def __init__(self, read: ParsedKeys, edit: Edit, by: str) -> None:
        name, held, kept, owner = read.name, read.keys, read.kept, read.owner
        self._name, self._held, self._read = name, held, read
        self.writes: list[pb.Op] = []
        self.parks = self.is_only_signed = False
        stored, now = held.stored.get(held.mark_key), time.time()
        if stored and read.mark is None and edit is not clear:
            raise InvalidInput(f"the mark of {name} is invalid or from a newer rollbook; clear it first")
        if not (owner or stored or kept):
            raise UnknownWorker(f"{name} is not registered")
        self._old = old = effective_mark(read.mark, kept) or UNMARKED
        self.mark = edit(current := without_expired(old, now))
        self._signs = bool(by) and intent(self.mark) != intent(current)
        if self._signs:
            self.mark = replace(self.mark, edited_by=by)
        if owner:  # One that is away may still keep the mark that this one absorbed.
            self.mark = replace(self.mark, absorbed=kept.id if kept else "")
        self._follow_taints()
        if read.lifecycle:
            self._follow_cordon()
            self.mark = replace(self.mark, lease="")
        else:
            lease = owner.lease if owner else (stored and stored.lease) or int(old.lease or "0", 16)
            self._follow_foreign_cordon(lease)
            self.mark = replace(self.mark, lease=f"{lease:x}" if owner or lease else "")
        is_there = owner or self.mark.instance or self.writes
        self.mark = replace(self.mark, gone_since=0 if is_there else old.gone_since or round(now, 3))
        self.changes = bool(self.writes) or intent(self.mark) != intent(old) or bool(stored and edit is clear)
        if kept and not owner:  # It signed off, and left its mark in its lifecycle's key.
            self.mark = replace(self.mark, absorbed="")
            self.writes.append(ops.delete(Span(held.lifecycle_key)))
        self._store_mark(stored, stored.value if stored and edit is not clear else b"")

    def _follow_taints(self) -> None:
        record, old = self._held.stored.get(self._held.card_key), self._old
        try:
            now = read_base_card(self._name, record.value if record else b"").taints
        except InvalidInput:
            return
        assert record is not None
        if lifecycle := self._read.lifecycle:
            own = lifecycle.taints | {taint for taint in now if taint.startswith(RESERVED_PREFIX)}
        else:
            own = now - (old.taints - old.own_taints)
            self.mark = replace(self.mark, own_taints=self.mark.taints & own)
        if (wanted := own | self.mark.taints) != now:
            self.writes.append(ops.overwrite(record.key, with_taints(record.value, wanted)))

    def _follow_cordon(self) -> None:
        held, lifecycle = self._held, self._read.lifecycle
        assert lifecycle
        if held.instance_key in held.stored:
            if self.mark.cordoned:
                self.writes.append(ops.delete(Span(held.instance_key)))
        elif self._old.cordoned and takes_traffic(lifecycle, self.mark) and held.card_key in held.stored:
            lease = held.stored[held.lifecycle_key].lease
            self.writes.append(ops.put(held.instance_key, instance_record(self._name, lifecycle.url), lease))

    def _follow_foreign_cordon(self, lease: int) -> None:
        key, saved = self._held.instance_key, self._old.instance.encode()
        instance = self._held.stored.get(key)
        parked = parked_instance(instance.value) if instance else None
        if instance or not self.mark.cordoned:
            self.mark = replace(self.mark, instance="")
        if self.mark.cordoned:
            if instance and parked is None:
                self.parks = True
                self.writes.append(ops.overwrite(key, placeholder_for(instance.value)))
        elif parked is not None:
            self.writes += ops.delete(Span(twin_key(key))), ops.overwrite(key, parked)
        elif saved and instance is None and lease:
            self.writes.append(ops.put(key, parked_instance(saved) or saved, lease))

    def _store_mark(self, stored: pb.KeyValue | None, previous: bytes) -> None:
        is_needless = is_blank(self.mark) and not self.mark.absorbed and not unknown_fields(previous, Mark)
        self.is_only_signed = is_needless and self._signs
        if is_needless and not self._signs:
            self.writes += [ops.delete(Span(stored.key))] if stored else []
        elif stored is None or stored.lease or self.mark != self._read.mark or previous != stored.value:
            self.writes.insert(0, ops.put(self._held.mark_key, mark_record(self.mark, previous)))
