"""Keeps HTTP engines out of Dynamo's namespaces, where they would break its fleet."""

from contextlib import suppress

from ..errors import InvalidInput, NamespaceConflict
from ..etcd import Link
from ..etcd.ops import Span
from ..format.keys import Keyspace, split_name
from ..format.records import is_dynamo, read_instance

_PAGE = 64


async def refuse_dynamo_namespace(link: Link, keys: Keyspace, name: str) -> None:
    """Looks at the first instances of each endpoint, so that the cost doesn't grow with the fleet."""
    namespace = split_name(name)[0]
    start, end = keys.span("instances", (namespace,))
    while True:
        page = await link.range(Span(start, end), limit=_PAGE)
        for kv in page.kvs:
            url = ""
            if (parsed := keys.parse(kv.key)) and parsed[1] != name:
                with suppress(InvalidInput):
                    url = read_instance(parsed[1], kv.value)
            if parsed and is_dynamo(url):
                raise NamespaceConflict(
                    f"the namespace {namespace!r} has Dynamo workers, such as {parsed[1]}; Dynamo can't call an"
                    " HTTP engine, and its card can lock real workers out, so use another namespace"
                )
        start = page.kvs[-1].key.rpartition(b"/")[0] + b"0" if page.more else end
        if start >= end:
            return
