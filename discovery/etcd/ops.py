"""The pieces of a transaction, and etcd's default limits on one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from . import etcd_pb2 as pb

MAX_OPS = 128
MAX_REQUEST_BYTES = 1536 * 1024
# Leaves room for the guards and for raft's own header.
MAX_BATCH_BYTES = MAX_REQUEST_BYTES - 4096
_WIDTH = 4
_NEVER = 2**62


class Span(NamedTuple):
    """The keys from `start` up to `end`; or, with no end, one key."""

    start: bytes
    end: bytes = b""


def page(span: Span, limit: int = 0, revision: int = 0, keys_only: bool = False) -> pb.Range:
    return pb.Range(key=span.start, range_end=span.end, limit=limit, revision=revision, keys_only=keys_only)


def put(key: bytes, value: bytes, lease: int = 0) -> pb.Op:
    return pb.Op(put=pb.Put(key=key, value=value, lease=lease))


def overwrite(key: bytes, value: bytes) -> pb.Op:
    """A put that leaves a key on its lease, and needs no permission for that lease's other keys."""
    return pb.Op(put=pb.Put(key=key, value=value, ignore_lease=True))


def touch(key: bytes) -> pb.Op:
    """Gives a key a new revision, and changes nothing else."""
    return pb.Op(put=pb.Put(key=key, ignore_value=True, ignore_lease=True))


def either(guard: pb.Guard, then: Iterable[pb.Op], otherwise: Iterable[pb.Op] = ()) -> pb.Op:
    return pb.Op(txn=pb.Txn(guards=[guard], ops=then, otherwise=otherwise))


def veto(key: bytes) -> pb.Op:
    """Where it is reached, etcd refuses the whole transaction with `FutureRevision`, before it applies any part."""
    return pb.Op(range=pb.Range(key=key, revision=_NEVER))


def delete(span: Span) -> pb.Op:
    return pb.Op(delete=pb.Delete(key=span.start, range_end=span.end))


def unchanged(key: bytes, seen: pb.KeyValue | None) -> pb.Guard:
    """Holds while the key is as it was read, or still absent."""
    return pb.Guard(target=pb.Guard.MOD_REVISION, key=key, mod_revision=seen.mod_revision if seen else 0)


def none_newer(span: Span, revision: int) -> pb.Guard:
    """Holds while no key of the span has been put since the revision. It doesn't see a delete."""
    return pb.Guard(
        relation=pb.Guard.LESS,
        target=pb.Guard.MOD_REVISION,
        key=span.start,
        range_end=span.end,
        mod_revision=revision + 1,
    )


def leased(key: bytes, lease: int) -> pb.Guard:
    return pb.Guard(target=pb.Guard.LEASE, key=key, lease=lease)


def nested(ops: Sequence[pb.Op]) -> Sequence[pb.Op]:
    """The ops in order, as a narrow tree of transactions.

    `--max-txn-ops` limits the sum of the widths from the root to a leaf, so 32 is enough for 10,000 ops. The
    first two stay at the top, since etcd's quota looks only at the puts there.
    """
    if len(ops) <= _WIDTH:
        return ops
    level = list(ops[2:])
    while len(level) > 1:
        level = [pb.Op(txn=pb.Txn(ops=level[at : at + _WIDTH])) for at in range(0, len(level), _WIDTH)]
    return [*ops[:2], *level]


def batches(ops: Iterable[pb.Op], most_ops: int = MAX_OPS, most_bytes: int = MAX_BATCH_BYTES) -> Iterator[list[pb.Op]]:
    """The ops in order, in as few transactions as the limits allow."""
    batch: list[pb.Op] = []
    size = 0
    for op in ops:
        cost = op.ByteSize() + 8
        if batch and (len(batch) == most_ops or size + cost > most_bytes):
            yield batch
            batch, size = [], 0
        batch.append(op)
        size += cost
    if batch:
        yield batch
