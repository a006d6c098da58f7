"""The pieces of a transaction, and etcd's default limits on one."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from . import etcd_pb2 as pb

MAX_OPS = 128
MAX_REQUEST_BYTES = 1536 * 1024
# Leaves room for the guards and for raft's own header.
MAX_BATCH_BYTES = MAX_REQUEST_BYTES - 4096


class Span(NamedTuple):
    """The keys from `start` up to `end`; or, with no end, one key."""

    start: bytes
    end: bytes = b""


def get(span: Span) -> pb.Op:
    return pb.Op(range=pb.Range(key=span.start, range_end=span.end))


def put(key: bytes, value: bytes, lease: int = 0) -> pb.Op:
    return pb.Op(put=pb.Put(key=key, value=value, lease=lease))


def delete(span: Span) -> pb.Op:
    return pb.Op(delete=pb.Delete(key=span.start, range_end=span.end))


def unchanged(key: bytes, seen: pb.KeyValue | None) -> pb.Guard:
    """Holds while the key is as it was read, or still absent."""
    return pb.Guard(target=pb.Guard.MOD_REVISION, key=key, mod_revision=seen.mod_revision if seen else 0)


def leased(key: bytes, lease: int) -> pb.Guard:
    return pb.Guard(target=pb.Guard.LEASE, key=key, lease=lease)


def batches(ops: Iterable[pb.Op]) -> Iterator[list[pb.Op]]:
    """The ops in order, in as few transactions as etcd accepts."""
    batch: list[pb.Op] = []
    size = 0
    for op in ops:
        cost = op.ByteSize() + 8
        if batch and (len(batch) == MAX_OPS or size + cost > MAX_BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(op)
        size += cost
    if batch:
        yield batch
