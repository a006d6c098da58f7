"""Listing the frontends, and how far each is behind."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from rollbook.discovery.errors import AccessDenied
from rollbook.discovery.etcd import Etcd, Link
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.etcd.scan import scan
from rollbook.discovery.format.frontends import Frontend, FrontendRecord
from rollbook.discovery.format.keys import Keyspace, Scope, format_scope, overlap, parse_scope, scopes_of
from rollbook.discovery.frontends.roll import read_stored
from rollbook.discovery.registrar.worker_keys import keyspace

from ..fleet.entries import Verdict
from ..fleet.snapshot import Snapshot
from .excerpt import Excerpt


class Listed(NamedTuple):
    frontend: Frontend
    lag: float
    """Seconds since the oldest cordon or withdrawal in its scope that it has not applied; 0 if there is none."""


async def frontends(etcd: Etcd, scope: str = "") -> list[Listed]:
    """Whatever has announced that it routes to workers of the scope."""
    keys, wanted = keyspace(etcd), parse_scope(scope)

    async def read(link: Link) -> list[Listed]:
        await (excerpt := Excerpt(link, keys, wanted)).add_marked_or_leaving()
        written = {key: kv.mod_revision for key, kv in excerpt.stored.items()}
        records = await stored_records(link, keys)
        return with_lags(records, excerpt.snapshot, keys, lambda key: written.get(key, 0), wanted)

    return await etcd.attempt(read)


def with_lags(
    records: list[FrontendRecord],
    snapshot: Snapshot,
    keys: Keyspace,
    written: Callable[[bytes], int],
    scope: Scope = (),
) -> list[Listed]:
    """`written` gives the revision of a key of the snapshot."""
    calls: dict[str, list[tuple[int, float]]] = {}
    for verdict in snapshot.excluded.values():
        for key, when in roll_calls(keys, verdict):
            for parts in scopes_of(verdict.name):
                calls.setdefault(format_scope(parts), []).append((written(key), when))
    now, listed = time.time(), []

    @cache
    def lag(scope: str, applied: int) -> float:
        lags = [now - when for revision, when in calls.get(scope, ()) if revision > applied]
        return max(0.001, *lags) if lags else 0

    for record in records:
        for each in record.frontends:
            if overlap(scope, parse_scope(each.scope)):
                listed.append(Listed(each, lag(each.scope, each.applied)))
    return sorted(listed, key=lambda each: (each.frontend.host, each.frontend.kind, each.frontend.id))


async def someone_keeps_marks(etcd: Etcd) -> bool:
    with suppress(AccessDenied):
        return any(each.keeps_marks for each in await etcd.attempt(partial(stored_records, keys=keyspace(etcd))))
    return False


async def stored_records(link: Link, keys: Keyspace) -> list[FrontendRecord]:
    kvs: list[pb.KeyValue] = []
    await scan(link, [Span(*keys.span("frontends", ()))], kvs.extend)
    return [read_stored(keys, kv) for kv in kvs]


def roll_calls(keys: Keyspace, verdict: Verdict) -> list[tuple[bytes, float]]:
    """The keys of the worker whose last write called the roll, each with its time."""
    mark, lifecycle, calls = verdict.mark, verdict.lifecycle, []
    if mark and mark.cordoned and mark.recount < (since := max(mark.since, mark.drain_since)):
        calls.append((keys.key("marks", verdict.name), since))
    if lifecycle and lifecycle.state == "draining":
        calls.append((keys.key("lifecycle", verdict.name), lifecycle.since))
    return calls
