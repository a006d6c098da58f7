"""Snapshots as JSON, for `--json`, the feeds and the page. Ids are hex strings, since they exceed 2^53."""

from typing import Any

import msgspec

from ..fleet.entries import Entry, Exclusion, Group, Verdict, Worker, as_worker, group_of
from ..fleet.lookup import bad_records
from ..fleet.snapshot import Snapshot

Document = dict[str, Any]

encode = msgspec.json.Encoder().encode


def snapshot_document(snapshot: Snapshot) -> Document:
    return {
        "revision": snapshot.revision,
        "status": snapshot.status,
        **({"error": snapshot.error} if snapshot.error else {}),
        "workers": [entry_document(snapshot.workers[name]) for name in sorted(snapshot.workers)],
        "excluded": [entry_document(snapshot.excluded[name]) for name in sorted(snapshot.excluded)],
        "groups": [entry_document(snapshot.groups[name]) for name in sorted(snapshot.groups)],
    }


def entry_document(entry: Entry) -> Document:
    match entry:
        case Worker():
            return {"name": entry.name, **_worker_fields(entry), "state": "ready", **_standing(entry)}
        case Exclusion():
            fields = _worker_fields(entry.worker) if entry.worker else {"url": entry.url}
            return {
                "name": entry.name,
                "reason": entry.reason,
                "state": entry.state,
                **fields,
                **_standing(entry),
            }
        case Group():
            return msgspec.structs.asdict(entry) | {"ready": entry.ready}


def explanation_document(snapshot: Snapshot, verdict: Verdict) -> Document:
    worker = as_worker(verdict)
    group = group_of(snapshot.groups, verdict)
    return {
        **entry_document(verdict),
        "routable": isinstance(verdict, Worker),
        "revision": snapshot.revision,
        "status": snapshot.status,
        "card": worker and msgspec.to_builtins(worker.card, order="deterministic"),
        "group_state": group and entry_document(group),
        "bad_records": [entry_document(each) for each in bad_records(snapshot, verdict.name)],
    }


def _worker_fields(worker: Worker) -> Document:
    config = msgspec.structs.asdict(worker.runtime_config)
    config["taints"] = sorted(config["taints"])
    return {
        "id": worker.id,
        "endpoint": worker.endpoint,
        "url": worker.url,
        "model": worker.model,
        "aliases": worker.aliases,
        "role": worker.role,
        "taints": sorted(worker.taints),
        "adapters": sorted(worker.adapters),
        "runtime_config": config,
    }


def _standing(verdict: Verdict) -> Document:
    lifecycle, mark = verdict.lifecycle, verdict.mark
    group = lifecycle and lifecycle.group
    return {
        "since": since(verdict),
        "incarnation": lifecycle and lifecycle.incarnation,
        "labels": lifecycle.labels if lifecycle else {},
        "in_flight": lifecycle and lifecycle.in_flight,
        "group": group and {"name": group.name, "rank": group.rank, "size": group.expected, "headless": group.headless},
        "mark": mark and {"cordoned": mark.cordoned, "reason": mark.reason, "taints": sorted(mark.taints)},
        "unconfirmed": verdict.unconfirmed,
    }


def since(verdict: Verdict) -> float | None:
    """When the worker entered its state, if that is known."""
    if isinstance(verdict, Exclusion) and verdict.state == "cordoned" and verdict.mark:
        return verdict.mark.since or None
    return (verdict.lifecycle and verdict.lifecycle.since) or None
