"""An operator's change to a worker, ours or Dynamo's, as one guarded transaction, which others' changes may share.

The transaction also makes the worker's card and instance agree with the mark, since a Dynamo worker doesn't know of
marks, and Dynamo's frontends don't read them. It puts no new key on such a worker's lease: etcd may refuse to renew
a lease that holds a key which the worker's role doesn't cover.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from .._support.tasks import gather
from ..errors import InvalidInput, LeaseNotFound, RollbookError, UnknownWorker
from ..etcd import Etcd, Link, ops
from ..etcd import etcd_pb2 as pb
from ..etcd.ops import Span
from ..etcd.scan import read_together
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
# Each worker takes four reads, four guards, and about as many writes.
_WORKERS_IN_A_BATCH = ops.MAX_OPS // 4
_BATCHES_AT_ONCE = 4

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
    return await _Change(etcd, name, edit, by, only_if_gone).make(dry_run)


async def edit_marks(
    etcd: Etcd, edits: Mapping[str, Edit], *, by: str = "", dry_run: bool = False
) -> dict[str, Edited | RollbookError]:
    """As `edit_mark` for each, in fewer transactions. One worker's failure spoils no other's."""
    changes = [_Change(etcd, name, edit, by) for name, edit in edits.items()]
    starts = iter(range(0, len(changes), _WORKERS_IN_A_BATCH))
    outcomes: dict[str, Edited | RollbookError] = {}

    async def make(batch: Sequence[_Change]) -> None:
        """Whatever stops a batch, it is halved, until the worker that is the cause stands alone."""
        try:
            if len(batch) == 1:
                outcomes[batch[0].name] = await batch[0].make(dry_run)
            else:
                outcomes.update(await _try_together(await etcd.link(0), batch, dry_run))
        except RollbookError as error:
            if len(batch) == 1:
                outcomes[batch[0].name] = error
        if batch[0].name not in outcomes:
            await gather(partial(make, half) for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]))

    async def work() -> None:
        for start in starts:
            await make(changes[start : start + _WORKERS_IN_A_BATCH])

    await gather([work] * _BATCHES_AT_ONCE)
    return outcomes


class _Change:
    """One worker's edit, through as many tries as it takes."""

    def __init__(self, etcd: Etcd, name: str, edit: Edit, by: str, only_if_gone: bool = False) -> None:
        self.name, self.held = name, (held := WorkerKeys(keyspace(etcd), name))
        self.keys = held.instance_key, held.lifecycle_key, held.mark_key, held.card_key
        self.may_be_made = False
        """By a write whose reply was lost."""
        self._etcd, self._edit, self._by, self._only_if_gone = etcd, edit, by, only_if_gone

    async def make(self, dry_run: bool) -> Edited:
        async def attempt(link: Link) -> Edited:
            while not (done := await _try_together(link, [self], dry_run)):
                pass
            return done[self.name]

        return await self._etcd.attempt(attempt)

    async def plan(self, link: Link) -> "_Plan | None":
        """From the keys as they were last read. None if it is to be left alone."""
        if self._only_if_gone and _owner(self.held):
            return None
        return _Plan(self.name, self.held, clear if await _has_left_for_good(link, self.held) else self._edit, self._by)


async def _try_together(link: Link, changes: Sequence[_Change], dry_run: bool) -> dict[str, Edited]:
    """All are made, or else none is, because a worker changed meanwhile."""
    _, pages = await read_together(link, [ops.page(Span(key)) for each in changes for key in each.keys])
    stored = {kv.key: kv for page in pages for kv in page.kvs}
    done: dict[str, Edited] = {}
    due: dict[_Change, _Plan] = {}
    for each in changes:
        each.held.stored = {key: stored[key] for key in each.keys if key in stored}
        if (plan := await each.plan(link)) is None:
            done[each.name] = Edited(False, each.held.mark or UNMARKED)
            continue
        done[each.name] = Edited(plan.changes or each.may_be_made, plan.mark)
        if plan.writes and not dry_run:
            due[each] = plan
    for each in due:
        each.may_be_made = done[each.name].changed
    with suppress(LeaseNotFound):
        if not due or await _commit(link, due):
            return done
    for each in due:
        each.may_be_made = False
    return {}


async def _has_left_for_good(link: Link, held: WorkerKeys) -> bool:
    """A Dynamo worker's id ends with its lease."""
    mark = held.mark
    lease = int(mark.lease or "0", 16) if mark and not _owner(held) else 0
    return bool(lease) and not await link.is_alive(lease)


async def _commit(link: Link, plans: Mapping[_Change, "_Plan"]) -> bool:
    guards = [guard for each in plans for guard in each.held.unchanged(*each.keys)]
    writes = [write for plan in plans.values() for write in plan.writes]
    if twins := [twin_key(each.held.instance_key) for each, plan in plans.items() if plan.parks]:
        # On a lease, so that they are deleted even if this process ends here.
        lease = (await link.grant(_TWIN_TTL)).id
        reply = await link.txn([*writes, *(ops.put(key, placeholder_for(b""), lease) for key in twins)], guards)
        with suppress(LeaseNotFound):
            await link.revoke(lease)
    else:
        reply = await link.txn(writes, guards)
    if reply.succeeded and (blank := [Span(each.held.mark_key) for each, plan in plans.items() if plan.is_only_signed]):
        await link.txn(ops.either(ops.none_newer(key, reply.header.revision), [ops.delete(key)]) for key in blank)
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
