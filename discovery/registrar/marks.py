"""An operator's change to one worker, ours or Dynamo's, as one guarded transaction.

The transaction also makes the worker's card and instance agree with the mark, since a Dynamo worker
doesn't know of marks, and Dynamo's frontends don't read them.
"""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from ..errors import InvalidInput, LeaseNotFound, UnknownWorker
from ..etcd import Etcd, Link, ops
from ..etcd import etcd_pb2 as pb
from ..etcd.ops import Span
from ..format.records import FORMAT, Mark, instance_record, own_record, read_base_card
from ..format.stored_card import with_taints
from ..format.taints import RESERVED_PREFIX
from .desired import MAX_LIFECYCLE_BYTES, takes_traffic
from .worker_keys import WorkerKeys, keyspace

UNMARKED = Mark(format=FORMAT)

Edit = Callable[[Mark], Mark]


def clear(_: Mark) -> Mark:
    return UNMARKED


async def edit_mark(etcd: Etcd, name: str, edit: Edit, *, dry_run: bool = False) -> bool:
    """Whether anything had to change. `edit` must give the same result when it is applied twice."""
    keys = WorkerKeys(keyspace(etcd), name)
    sent = False

    async def attempt(link: Link) -> bool:
        nonlocal sent
        while True:
            await keys.read(link)
            writes = _plan(name, keys, edit)
            if dry_run or not writes:
                return bool(writes) or sent  # A write whose reply was lost may have done it.
            sent = True
            guards = keys.unchanged(keys.instance_key, keys.lifecycle_key, keys.mark_key, keys.card_key)
            with suppress(LeaseNotFound):
                if (await link.txn(writes, guards)).succeeded:
                    return True
            sent = False

    return await etcd.attempt(attempt)


def _plan(name: str, keys: WorkerKeys, edit: Edit) -> list[pb.Op]:
    stored = keys.stored
    if keys.mark_key in stored and keys.mark is None and edit is not clear:
        raise InvalidInput(f"the mark of {name} is invalid or from a newer rollbook; clear it first")
    old = keys.mark or UNMARKED
    new = edit(old)
    owner = stored.get(keys.lifecycle_key) or stored.get(keys.card_key) or stored.get(keys.instance_key)
    if owner is None and old.instance:
        owner = stored[keys.mark_key]  # The cordon took a Dynamo worker's only key, and has its lease.
    if owner is None:
        # What a departed worker left can be lifted, but nothing is made for one.
        if keys.mark_key not in stored or new.taints - old.taints or new.cordoned > old.cordoned:
            raise UnknownWorker(f"{name} is not registered")
        return _store_mark(keys, new, stored[keys.mark_key].lease)
    new, card_writes = _follow_taints(name, keys, old, new)
    new, instance_writes = _follow_cordon(name, keys, old, new, owner.lease)
    # Our ids outlive their leases, so our marks do too. A Dynamo worker's id never returns.
    lease = 0 if keys.lifecycle_key in stored else owner.lease
    return [*_store_mark(keys, new, lease), *card_writes, *instance_writes]


def _follow_taints(name: str, keys: WorkerKeys, old: Mark, new: Mark) -> tuple[Mark, list[pb.Op]]:
    record = keys.stored.get(keys.card_key)
    try:
        now = read_base_card(name, record.value if record else b"").taints
    except InvalidInput:
        return new, []
    assert record is not None
    if lifecycle := keys.lifecycle:
        own = lifecycle.taints | {taint for taint in now if taint.startswith(RESERVED_PREFIX)}
    else:
        own = now - (old.taints - old.own_taints)
        new = replace(new, own_taints=new.taints & own)
    if own | new.taints == now:
        return new, []
    return new, [ops.put(record.key, with_taints(record.value, own | new.taints), record.lease)]


def _follow_cordon(name: str, keys: WorkerKeys, old: Mark, new: Mark, lease: int) -> tuple[Mark, list[pb.Op]]:
    instance, lifecycle = keys.stored.get(keys.instance_key), keys.lifecycle
    if new.cordoned:
        if instance is None:
            return new, []
        saved = "" if lifecycle else instance.value.decode(errors="replace")
        return replace(new, instance=saved), [ops.delete(Span(keys.instance_key))]
    record = old.instance.encode()
    if lifecycle and old.cordoned and takes_traffic(lifecycle, new) and keys.card_key in keys.stored:
        record = instance_record(name, lifecycle.url)
    writes = [ops.put(keys.instance_key, record, lease)] if record and instance is None else []
    return replace(new, instance=""), writes


def _store_mark(keys: WorkerKeys, mark: Mark, lease: int) -> list[pb.Op]:
    if not (mark.cordoned or mark.taints):
        return [ops.delete(Span(keys.mark_key))] if keys.mark_key in keys.stored else []
    record = own_record(mark)
    if len(record) > MAX_LIFECYCLE_BYTES:
        raise InvalidInput(f"the taints and reason take {len(record):,} bytes; the limit is {MAX_LIFECYCLE_BYTES:,}")
    return [] if mark == keys.mark else [ops.put(keys.mark_key, record, lease)]
