"""One fresh snapshot, for decisions that must not rest on a watch that may be a moment behind."""

from collections.abc import Callable, Sequence

from anyio.lowlevel import checkpoint

from rollbook.discovery.etcd import Link
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.etcd.scan import scan
from rollbook.discovery.format.keys import KINDS, Keyspace, Scope

from ..fleet.snapshot import Snapshot
from ..join.join import Join
from .publisher import Publisher


async def list_once(
    link: Link, keys: Keyspace, scope: Scope, inspect: Callable[[pb.KeyValue], None] | None = None
) -> Snapshot:
    join, view = Join(keys), Publisher()

    def consume(kvs: Sequence[pb.KeyValue]) -> None:
        for kv in kvs:
            join.set(kv.key, kv.value)
            if inspect:
                inspect(kv)

    revision = await scan(link, [Span(*keys.span(kind, scope)) for kind in KINDS], consume)
    while not join.settled:
        view.stage(join.settle(500))
        await checkpoint()
    view.publish(revision)
    return view.current
