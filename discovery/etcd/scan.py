"""Listing spans of keys in pages, all at one revision."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from .._support.tasks import background
from ..errors import NoSpace, TooLarge
from . import etcd_pb2 as pb
from . import ops
from .link import RANGE_TIMEOUT, Link
from .ops import Span

# Small, so that parsing starts early.
_FIRST_PAGE_KEYS = 128
# Of all spans together. Small, so that each reply takes the memory that the last one freed.
_PAGE_BYTES = 640 << 10
# etcd counts all the remaining keys for each page, so a large span takes larger pages.
_MOST_PAGES = 32
_LARGEST_PAGE_BYTES = 16 << 20
# What is handed over between two turns of the event loop.
_SLICE_BYTES = 512 << 10
_SLICE_KEYS = 500

Vet = Callable[[int], Awaitable[None]]
"""Gets a scan's revision each time that some pages are consumed, and may end the scan by raising."""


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
    vet: Vet | None = None,
) -> int:
    """Hand every key of the spans to `consume`, in no set order, and return the revision.

    Raises `Compacted` if that revision is compacted meanwhile.
    """

    async def fetch(requests: Sequence[pb.Range]) -> None:
        fetched.put_nowait((await read_together(link, requests, RANGE_TIMEOUT))[1])

    fetched: asyncio.Queue[list[pb.RangeReply]] = asyncio.Queue()
    async with _scanning(link) as tasks:
        requests = [ops.page(span, int(_FIRST_PAGE_KEYS * link.page_share), revision, keys_only) for span in spans]
        header, pages = await read_together(link, requests, RANGE_TIMEOUT)
        revision, total = revision or header.revision, 0
        while True:
            total = max(total, sum(map(_bytes_from, pages)))  # Larger records may come after smaller ones.
            if requests := _next_requests(requests, pages, int(_page_bytes(total) * link.page_share), revision):
                tasks.start_soon(fetch, requests)  # etcd prepares the next pages while these are consumed.
                await checkpoint()  # gRPC sends the request from a task of its own, a turn later.
            for kvs in _slices(pages):
                await checkpoint()
                consume(kvs)
            if vet:
                await vet(revision)
            if not requests:
                break
            pages = await fetched.get()
    return revision


@asynccontextmanager
async def _scanning(link: Link) -> AsyncIterator[TaskGroup]:
    async def notice_a_dead_link() -> None:
        """A page may take long, so its own time-out would."""
        await anyio.sleep(link.timing.ping_timeout / 4)
        await link.ping()

    try:
        async with background() as tasks:
            tasks.start_soon(notice_a_dead_link)
            yield tasks
    finally:
        link.broke_in_a_scan |= link.error is not None


def _page_bytes(total: int) -> int:
    return max(_PAGE_BYTES, min(total // _MOST_PAGES, _LARGEST_PAGE_BYTES))


def _next_requests(
    requests: Sequence[pb.Range], pages: Sequence[pb.RangeReply], page_bytes: int, revision: int
) -> list[pb.Range]:
    """For the same part of each unfinished span, so that all end together, in the fewest calls."""
    unfinished = [(request, page) for request, page in zip(requests, pages, strict=True) if page.more]
    left = sum(_bytes_from(page) for _, page in unfinished)
    return [
        ops.page(
            Span(page.kvs[-1].key + b"\0", request.range_end),
            max(1, page.count * page_bytes // left),
            revision,
            request.keys_only,
        )
        for request, page in unfinished
    ]


def _slices(pages: Sequence[pb.RangeReply]) -> Iterator[Sequence[pb.KeyValue]]:
    for page in pages:
        kvs = page.kvs
        step = max(1, min(_SLICE_KEYS, _SLICE_BYTES // _mean_size(kvs)))
        yield from (kvs[start : start + step] for start in range(0, len(kvs), step))


def _bytes_from(page: pb.RangeReply) -> int:
    """Of the page and of the rest of its span, by estimate."""
    return page.count * _mean_size(page.kvs)


def _mean_size(kvs: Sequence[pb.KeyValue]) -> int:
    """In bytes, by a sample."""
    sample = kvs[:: len(kvs) // 16 + 1]
    return sum(kv.ByteSize() for kv in sample) // len(sample) if sample else 1
