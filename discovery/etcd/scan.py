"""Listing spans of keys in pages, all at one revision."""

from collections.abc import Callable, Sequence

import anyio
from anyio.lowlevel import checkpoint
from anyio.streams.memory import MemoryObjectSendStream

from .._support.tasks import background
from . import etcd_pb2 as pb
from .link import Link
from .ops import Span

_FIRST_PAGE_KEYS = 500
_PAGE_BYTES = 1 << 20
# etcd counts all the remaining keys for each page, so a large span takes larger pages.
_MOST_PAGES = 64
_LARGEST_PAGE_BYTES = 16 << 20
# What is handed over between two turns of the event loop.
_SLICE_BYTES = 256 << 10
_SLICE_KEYS = 500


async def scan(
    link: Link,
    spans: Sequence[Span],
    consume: Callable[[Sequence[pb.KeyValue]], None],
    *,
    revision: int = 0,
    keys_only: bool = False,
) -> int:
    """Hand every key of the spans to `consume`, in no set order, and return the revision.

    Raises `Compacted` if that revision is compacted meanwhile.
    """
    revision = revision or await link.revision(spans[0].start)

    async def fetch(span: Span, pages: MemoryObjectSendStream[tuple[pb.RangeReply, int]]) -> None:
        limit, total = _FIRST_PAGE_KEYS, 0
        with pages:
            while True:
                page = await link.range(span, limit=limit, revision=revision, keys_only=keys_only)
                if not page.kvs:
                    return
                sample = page.kvs[:: len(page.kvs) // 16 + 1]
                key_bytes = sum(kv.ByteSize() for kv in sample) // len(sample)
                await pages.send((page, max(1, min(_SLICE_KEYS, _SLICE_BYTES // key_bytes))))
                if not page.more:
                    return
                total = total or page.count
                wanted = max(_PAGE_BYTES, min(total * key_bytes // _MOST_PAGES, _LARGEST_PAGE_BYTES))
                limit = max(1, wanted // key_bytes)
                span = Span(page.kvs[-1].key + b"\0", span.end)

    # etcd prepares the next pages while this one is consumed.
    sender, receiver = anyio.create_memory_object_stream[tuple[pb.RangeReply, int]]()
    with receiver:
        async with background() as tasks:
            with sender:
                for span in spans:
                    tasks.start_soon(fetch, span, sender.clone())
            async for page, step in receiver:
                for start in range(0, len(page.kvs), step):
                    await checkpoint()
                    consume(page.kvs[start : start + step])
    return revision
