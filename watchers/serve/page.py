"""The events that keep the page current: a snapshot, then changes a few times a second."""

import time
from collections.abc import Awaitable, Callable

import anyio

from ..fleet.entries import KINDS, Capacity, Entry, Verdict, as_worker
from ..fleet.snapshot import Snapshot
from ..outputs.snapshot_json import Document, encode, entry_document
from ..routing import models
from .hub import Feed

_PAUSE = 0.25
_SHOWN = {
    *("kind", "name", "state", "reason", "since", "url", "model", "role", "taints", "adapters", "unconfirmed"),
    *("capacity", "size", "ready", "lacks"),
}


async def send_events(feed: Feed, write: Callable[[bytes], Awaitable[None]]) -> None:
    sent, pulses = None, feed.pulse.reader()
    while True:
        started, news = time.monotonic(), b""
        if sent is not feed.view.current:
            sent, news = await feed.encoder.render(_news, sent)
        assert sent
        age = feed.view.upstream.unconfirmed_for
        head = encode({"revision": sent.revision, "status": sent.status, "error": sent.error, "age": age})
        await write(b"data: %b\n\n" % (head[:-1] + b"," + news[1:] if news else head))
        # Readiness is judged over the whole fleet, so a large one is sent less often.
        await anyio.sleep(min(2, max(_PAUSE, 10 * (time.monotonic() - started))))
        await pulses.next()


def _news(snapshot: Snapshot, older: Snapshot | None) -> bytes:
    changes = snapshot.changes_since(older or Snapshot._of(0, ()))
    rows = {name: entry and _row(entry) for name, entry in changes.entries().items() if name not in changes.manifests}
    return encode({"whole": older is None, "models": models(snapshot), "entries": rows})


def _row(entry: Entry) -> Document:
    row = entry_document(entry, with_config=False)
    row["kind"] = KINDS[type(entry)]
    if isinstance(entry, Verdict) and (worker := as_worker(entry)):
        row["capacity"] = Capacity.of(worker)
    return {name: value for name, value in row.items() if name in _SHOWN}
