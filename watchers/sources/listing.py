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


async def read_join(link: Link, keys: Keyspace, scope: Scope, inspect: Inspector) -> tuple[Join, int]:
    """A join that has been given every key of the scope, and the revision. `inspect` sees each key too."""
    join = Join(keys)

    def consume(kvs: Sequence[pb.KeyValue]) -> None:
        for kv in kvs:
            key = kv.key
            join.set(key, kv.value)
            inspect(key, kv)

    return join, await scan(link, spans_of(keys, scope), consume)


async def list_once(link: Link, keys: Keyspace, scope: Scope, inspect: Inspector = lambda key, kv: None) -> Snapshot:
    """One fresh snapshot, for decisions that must not rest on a watch that may be a moment behind."""
    join, revision = await read_join(link, keys, scope, inspect)
    entries: dict[str, Entry | None] = {}
    while not join.settled:
        entries |= join.settle(PER_TURN)
        await checkpoint()
    return Snapshot._of(revision, filter(None, entries.values()), scope)
