"""The events that keep the page current: a snapshot, then changes a few times a second."""

import time
from collections.abc import Awaitable, Callable

import anyio
from anyio import to_thread

from ..fleet.entries import Capacity, Entry, Exclusion, Group, as_worker, state_of
from ..fleet.snapshot import Snapshot
from ..outputs.snapshot_json import Document, encode, entry_document, since
from ..routing import models
from ..sources.publisher import Publisher
from .hub import Feed

_PAUSE = 0.25


async def send_events(feed: Feed, write: Callable[[bytes], Awaitable[None]]) -> None:
    sent, pulses = None, feed.pulse.reader()
    while True:
        snapshot, started = feed.view.current, time.monotonic()
        age = time.time() - feed.view.upstream.confirmed_at
        await write(b"data: " + await to_thread.run_sync(_event, sent, snapshot, age) + b"\n\n")
        sent = snapshot
        # Readiness is judged over the whole fleet, so a large one is sent less often.
        await anyio.sleep(min(2, max(_PAUSE, 10 * (time.monotonic() - started))))
        await pulses.next()


def _event(older: Snapshot | None, snapshot: Snapshot, age: float) -> bytes:
    event: Document = {"revision": snapshot.revision, "status": snapshot.status, "error": snapshot.error, "age": age}
    if snapshot is not older:
        entries = snapshot.changes_since(older or Publisher().current).entries()
        event |= {"whole": older is None, "models": models(snapshot)}
        event["entries"] = {name: entry and _row(entry) for name, entry in entries.items()}
    return encode(event)


def _row(entry: Entry) -> Document:
    if isinstance(entry, Group):
        return {"kind": "group", **entry_document(entry)}
    row: Document = {"name": entry.name, "state": state_of(entry), "url": entry.url, "since": since(entry)}
    row |= {"kind": "excluded", "reason": entry.reason} if isinstance(entry, Exclusion) else {"kind": "worker"}
    if worker := as_worker(entry):
        row |= {
            "model": worker.model,
            "role": worker.role,
            "taints": sorted(worker.taints),
            "adapters": sorted(worker.adapters),
            "capacity": Capacity.of(worker.runtime_config),
            "unconfirmed": entry.unconfirmed,
        }
    return row
