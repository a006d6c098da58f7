"""Snapshots as JSON, for `--json`, the feeds and the page. Ids are hex strings, since they exceed 2^53."""

from typing import Any

import msgspec

from rollbook.discovery.format.holds import holds_of
from rollbook.discovery.format.records import Hold

from ..fleet.entries import (
    Entry,
    Exclusion,
    Group,
    Manifest,
    Verdict,
    Worker,
    address_of,
    as_worker,
    group_of,
    last_words_of,
    since,
    state_of,
    worker_fields,
)
from ..fleet.lookup import bad_records
from ..fleet.snapshot import Snapshot

Document = dict[str, Any]

encode = msgspec.json.Encoder().encode


def snapshot_document(snapshot: Snapshot) -> Document:
    return {
        "revision": snapshot.revision,
        "status": snapshot.status,
        **({"error": snapshot.error} if snapshot.error else {}),
        **{
            name: [entry_document(section[each]) for each in sorted(section)]
            for name, section in snapshot._sections().items()
        },
    }


def entry_document(entry: Entry, with_config: bool = True) -> Document:
    if isinstance(entry, Manifest):
        return msgspec.structs.asdict(entry)
    if isinstance(entry, Group):
        return msgspec.structs.asdict(entry) | {"ready": entry.ready}
    worker = as_worker(entry)
    document: Document = worker_fields(worker) if worker else {"name": entry.name, "url": address_of(entry)}
    if words := last_words_of(entry):
        document["last_words"] = msgspec.structs.asdict(words) | {"message": str(words)}
        if words.model and not worker:
            document |= {"model": words.model, "role": words.role}
    if worker and with_config:
        config = document["runtime_config"] = msgspec.structs.asdict(worker.runtime_config)
        config["taints"] = sorted(config["taints"])
    if isinstance(entry, Exclusion):
        document |= {"reason": entry.reason, "exposed": entry.exposed}
    document["state"] = state_of(entry)
    return document | _standing(entry)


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
        "caveats": verdict.lifecycle.caveats if verdict.lifecycle else (),
        "bad_records": [entry_document(each) for each in bad_records(snapshot, verdict.name)],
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
        "mark": mark
        and {
            "cordoned": mark.cordoned,
            "reason": mark.reason,
            "taints": sorted(mark.taints),
            "weight": mark.weight,
            "holds": {name: _hold(each) for name, each in sorted(holds_of(mark).items())},
        },
        "unconfirmed": verdict.unconfirmed,
    }


def _hold(hold: Hold) -> Document:
    return {"by": hold.by, "since": hold.since, "reason": hold.reason, "until": hold.until or None}
