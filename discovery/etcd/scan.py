"""Listing spans of keys in pages, all at one revision."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

import anyio
from anyio.lowlevel import checkpoint

from .._support.tasks import background
from ..errors import NoSpace, TooLarge
from . import etcd_pb2 as pb
from . import ops
from .link import RANGE_TIMEOUT, Link
from .ops import Span

# Small, so that parsing starts early, and each page takes the memory that the last one freed.
_FIRST_PAGE_KEYS = 128
_PAGE_BYTES = 512 << 10
# etcd counts all the remaining keys for each page, so a large span takes larger pages.
_MOST_PAGES = 32
_LARGEST_PAGE_BYTES = 16 << 20
# What is handed over between two turns of the event loop.
_SLICE_BYTES = 256 << 10
_SLICE_KEYS = 500


async def read_together(
    link: Link, requests: Sequence[pb.Range], timeout: float | None = None
) -> tuple[pb.Header, list[pb.RangeReply]]:
    """All at the revision that they name, or else at the header's."""
    with suppress(NoSpace, TooLarge):
        reply = await link.call("KV/Txn", pb.Txn(ops=[pb.Op(range=each) for each in requests]), pb.TxnReply, timeout)
        return reply.header, [each.range for each in reply.replies]
    # Before 3.4.20 and 3.5.7, a full etcd refuses even a transaction that only reads.
    pages: list[pb.RangeReply] = []
    for each in requests:
        each.revision = each.revision or (pages[0].header.revision if pages else 0)
        pages.append(await link.call("KV/Range", each, pb.RangeReply, timeout))
    return pages[0].header, pages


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

    async def notice_a_dead_link() -> None:
        """A page may take long, so its own time-out would."""
        await anyio.sleep(link.timing.ping_timeout / 4)
        await link.ping()

    async def fetch(span: Span, limit: int) -> None:
        pages.put_nowait((span, await link.range(span, limit=limit, revision=revision, keys_only=keys_only)))

    pages: asyncio.Queue[tuple[Span, pb.RangeReply]] = asyncio.Queue()
    async with background() as tasks:
        tasks.start_soon(notice_a_dead_link)
        requests = [ops.page(span, _FIRST_PAGE_KEYS, revision, keys_only) for span in spans]
        header, first_pages = await read_together(link, requests, RANGE_TIMEOUT)
        revision = revision or header.revision
        totals = {span.end: page.count for span, page in zip(spans, first_pages, strict=True)}
        for first in zip(spans, first_pages, strict=True):
            pages.put_nowait(first)
        unfinished = len(spans)
        while unfinished:
            span, page = await pages.get()
            kvs, key_bytes = page.kvs, _mean_size(page.kvs)
            if page.more:  # etcd prepares the next page while this one is consumed.
                wanted = max(_PAGE_BYTES, min(totals[span.end] * key_bytes // _MOST_PAGES, _LARGEST_PAGE_BYTES))
                tasks.start_soon(fetch, Span(kvs[-1].key + b"\0", span.end), max(1, wanted // key_bytes))
                await checkpoint()  # gRPC sends the request from a task of its own, a turn later.
            else:
                unfinished -= 1
            step = max(1, min(_SLICE_KEYS, _SLICE_BYTES // key_bytes))
            for start in range(0, len(kvs), step):
                await checkpoint()
                consume(kvs[start : start + step])
    return revision


def _mean_size(kvs: Sequence[pb.KeyValue]) -> int:
    """In bytes, by a sample."""
    sample = kvs[:: len(kvs) // 16 + 1]
    return sum(kv.ByteSize() for kv in sample) // len(sample) if sample else 1
