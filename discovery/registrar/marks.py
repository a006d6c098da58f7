"""An operator's change to one worker, ours or Dynamo's, as one guarded transaction.

The transaction also makes the worker's card and instance agree with the mark, since a Dynamo worker doesn't know of
marks, and Dynamo's frontends don't read them. It puts no new key on such a worker's lease: etcd may refuse to renew
a lease that holds a key which the worker's role doesn't cover.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from ..errors import InvalidInput, LeaseNotFound, UnknownWorker
from ..etcd import Etcd, Link, ops
from ..etcd import etcd_pb2 as pb
from ..etcd.ops import Span
from ..format.holds import UNMARKED, intent, is_blank, without_expired
from ..format.mark_record import mark_record
from ..format.notes import effective_mark
from ..format.placeholder import parked_instance, placeholder_for, twin_key
from ..format.records import Mark, instance_record, read_base_card, unknown_fields
from ..format.stored_card import with_taints
from ..format.taints import RESERVED_PREFIX
from .desired import takes_traffic
from .worker_keys import WorkerKeys, keyspace

_TWIN_TTL = 2

Edit = Callable[[Mark], Mark]
"""It must give the same result when it is applied twice."""


def clear(mark: Mark) -> Mark:
    return replace(UNMARKED, absorbed=mark.absorbed)


class Edited(NamedTuple):
    changed: bool
    mark: Mark


async def tend_mark(etcd: Etcd, name: str) -> None:
    """Do what is due with no operator: lift expired holds, store a kept mark, and put back what a worker has undone."""
    with suppress(UnknownWorker):
        await edit_mark(etcd, name, lambda mark: mark)


async def edit_mark(
    etcd: Etcd, name: str, edit: Edit, *, by: str = "", dry_run: bool = False, only_if_gone: bool = False
) -> Edited:
    """A delete can't tell who made it. So an edit `by` someone that leaves the mark blank stores it so first."""
    held = WorkerKeys(keyspace(etcd), name)
    sent = False

    async def attempt(link: Link) -> Edited:
        nonlocal sent
        while True:
            await held.read(link)
            if only_if_gone and _owner(held):
                return Edited(False, held.mark or UNMARKED)
            plan = _Plan(name, held, clear if await _has_left_for_good(link, held) else edit, by)
            if dry_run or not plan.writes:
                return Edited(plan.changes or sent, plan.mark)  # A write whose reply was lost may have done it.
            sent = plan.changes
            with suppress(LeaseNotFound):
                if await _commit(link, held, plan):
                    return Edited(plan.changes, plan.mark)
            sent = False

    return await etcd.attempt(attempt)


async def _has_left_for_good(link: Link, held: WorkerKeys) -> bool:
    """A Dynamo worker's id ends with its lease."""
    mark = held.mark
    lease = int(mark.lease or "0", 16) if mark and not _owner(held) else 0
    return bool(lease) and not await link.is_alive(lease)


async def _commit(link: Link, held: WorkerKeys, plan: "_Plan") -> bool:
    guards = held.unchanged(held.instance_key, held.lifecycle_key, held.mark_key, held.card_key)
    if not plan.parks:
        reply = await link.txn(plan.writes, guards)
        if reply.succeeded and plan.is_only_signed:
            key = Span(held.mark_key)
            await link.txn([ops.delete(key)], [ops.none_newer(key, reply.header.revision)])
        return reply.succeeded
    # On a lease, so that it is deleted even if this process ends here.
    lease = (await link.grant(_TWIN_TTL)).id
    twin = ops.put(twin_key(held.instance_key), placeholder_for(b""), lease)
    reply = await link.txn([*plan.writes, twin], guards)
    with suppress(LeaseNotFound):
        await link.revoke(lease)
    return reply.succeeded


def _owner(held: WorkerKeys) -> pb.KeyValue | None:
    stored = held.stored
    lifecycle = None if held.left_behind or (held.kept and not held.lifecycle) else stored.get(held.lifecycle_key)
    return lifecycle or stored.get(held.card_key) or stored.get(held.instance_key)


class _Plan:
    """The writes that turn a worker's keys, as they were read, into what the edited mark asks for."""

    def __init__(self, name: str, held: WorkerKeys, edit: Edit, by: str) -> None:
        self._name, self._held = name, held
        self.writes: list[pb.Op] = []
        self.parks = self.is_only_signed = False
        stored, owner, now = held.stored.get(held.mark_key), _owner(held), time.time()
        if stored and held.mark is None and edit is not clear:
            raise InvalidInput(f"the mark of {name} is invalid or from a newer rollbook; clear it first")
        if not (owner or stored or held.kept):
            raise UnknownWorker(f"{name} is not registered")
        self._old = old = effective_mark(held.mark, held.kept) or UNMARKED
        self.mark = edit(current := without_expired(old, now))
        self._signs = bool(by) and intent(self.mark) != intent(current)
        if self._signs:
            self.mark = replace(self.mark, edited_by=by)
        if owner:  # One that is away may still keep the mark that this one absorbed.
            self.mark = replace(self.mark, absorbed=held.kept.id if held.kept else "")
        self._follow_taints()
        if held.lifecycle:
            self._follow_cordon()
            self.mark = replace(self.mark, lease="")
        else:
            lease = owner.lease if owner else (stored and stored.lease) or int(old.lease or "0", 16)
            self._follow_foreign_cordon(lease)
            self.mark = replace(self.mark, lease=f"{lease:x}" if owner or lease else "")
        is_there = owner or self.mark.instance or self.writes
        self.mark = replace(self.mark, gone_since=0 if is_there else old.gone_since or round(now, 3))
        self.changes = bool(self.writes) or intent(self.mark) != intent(old) or bool(stored and edit is clear)
        if held.kept and not owner:  # It signed off, and left its mark in its lifecycle's key.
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
        if lifecycle := self._held.lifecycle:
            own = lifecycle.taints | {taint for taint in now if taint.startswith(RESERVED_PREFIX)}
        else:
            own = now - (old.taints - old.own_taints)
            self.mark = replace(self.mark, own_taints=self.mark.taints & own)
        if (wanted := own | self.mark.taints) != now:
            self.writes.append(ops.overwrite(record.key, with_taints(record.value, wanted)))

    def _follow_cordon(self) -> None:
        held, lifecycle = self._held, self._held.lifecycle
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
        elif stored is None or stored.lease or self.mark != self._held.mark or previous != stored.value:
            self.writes.insert(0, ops.put(self._held.mark_key, mark_record(self.mark, previous)))
