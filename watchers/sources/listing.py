"""Reading a scope of etcd into a join."""

from collections.abc import Callable, Sequence

from anyio.lowlevel import checkpoint

from rollbook.discovery.etcd import Link
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.etcd.scan import scan
from rollbook.discovery.format.keys import KINDS, Keyspace, Scope

from ..fleet.entries import Entry
from ..fleet.snapshot import Snapshot
from ..join.join import Join

PER_TURN = 500
"""Entries that are judged between two turns of the event loop."""

Inspector = Callable[[bytes, pb.KeyValue], None]


def spans_of(keys: Keyspace, scope: Scope) -> list[Span]:
    return [Span(*keys.span(kind, scope)) for kind in KINDS] + [Span(*keys.span("manifests", scope[:1]))]


async def list_once(link: Link, keys: Keyspace, scope: Scope, inspect: Inspector = lambda key, kv: None) -> Snapshot:
    """One fresh snapshot, for decisions that must not rest on a watch that may be a moment behind."""

    def consume(kvs: Sequence[pb.KeyValue]) -> None:
        for kv in kvs:
            join.set(key := kv.key, kv.value)
            inspect(key, kv)

    join = Join(keys)
    revision = await scan(link, spans_of(keys, scope), consume)
    entries: dict[str, Entry | None] = {}
    while not join.settled:
        entries |= join.settle(PER_TURN)
        await checkpoint()
    return Snapshot._of(revision, filter(None, entries.values()), scope)
