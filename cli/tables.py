"""A snapshot, for people."""

import time
from collections.abc import Iterator

from rollbook.discovery.format.holds import holds_of
from rollbook.discovery.format.records import Mark
from rollbook.watchers import Changes, Exclusion, Group, Manifest, Snapshot, Worker
from rollbook.watchers.fleet.entries import (
    Capacity,
    Verdict,
    address_of,
    declaration,
    duty_of,
    last_words_of,
    since,
    unapplied_taints,
)

from .output import age, listed, print_table, say


def print_snapshot(snapshot: Snapshot, wide: bool = False) -> None:
    workers = [snapshot.workers[name] for name in sorted(snapshot.workers)]
    excluded = [snapshot.excluded[name] for name in sorted(snapshot.excluded)]
    shown = [each for each in excluded if each.state != "helper"]
    if workers:
        titles = "WORKER", "MODEL", "ROLE", "URL", "READY", "TAINTS", "ADAPTERS", *("WEIGHT", "LABELS") * wide
        print_table(titles, (_worker_row(each, wide) for each in workers), wide)
        say()
    if snapshot.groups:
        print_table(
            ("GROUP", "STATE", "CAPACITY", "MEMBERS"),
            (
                (
                    name,
                    "ready" if each.ready else "not ready",
                    capacity(each.capacity),
                    each.lacks or f"{each.size} of {each.size}",
                )
                for name, each in sorted(snapshot.groups.items())
            ),
            wide,
        )
        say()
    if shown:
        titles = "NOT ROUTABLE", "STATE", "FOR", "MODEL", "URL", *("LABELS",) * wide, "REASON"
        print_table(titles, (_exclusion_row(each, wide) for each in shown), wide)
        say()
    listed_above: list[Verdict] = [*workers, *shown]
    returned = (each for each in listed_above if each.lifecycle and each.lifecycle.state != "gone")
    # The reason above tells of those that have not been launched again.
    if crashed := [
        (each.name, age(words.time), words.model, words) for each in returned if (words := last_words_of(each))
    ]:
        print_table(("CRASHED LATELY", "AGO", "MODEL", "REASON"), crashed, wide)
        say()
    helpers = f", {len(excluded) - len(shown)} Dynamo helper endpoints" if len(shown) < len(excluded) else ""
    say(f"{len(workers)} routable, {len(shown)} not{helpers}; {standing(snapshot)}")


def _worker_row(worker: Worker, wide: bool) -> tuple[str, ...]:
    ready = "unconfirmed" if worker.unconfirmed else age(since(worker))
    most = None if wide else 6
    return (
        worker.name,
        worker.model,
        worker.role,
        worker.url,
        ready,
        listed(worker.taints, most) + overwritten(worker),
        listed(worker.adapters, most),
        *((f"{worker.weight:g}", _labels(worker)) if wide else ()),
    )


def _exclusion_row(exclusion: Exclusion, wide: bool) -> tuple[str, ...]:
    _, model, _ = duty_of(exclusion) or ("", "", "")
    lasted, labels = age(since(exclusion)), [_labels(exclusion)] if wide else []
    return exclusion.name, exclusion.state, lasted, model, address_of(exclusion), *labels, exclusion.reason


def _labels(verdict: Verdict) -> str:
    return listed(map("=".join, verdict.lifecycle.labels.items()), None) if verdict.lifecycle else ""


def standing(snapshot: Snapshot) -> str:
    return f"revision {snapshot.revision}, {snapshot.status}" + (f": {snapshot.error}" if snapshot.error else "")


def capacity(total: Capacity) -> str:
    parts = (total.max_num_seqs, "seqs"), (total.total_kv_blocks, "KV blocks")
    return ", ".join(f"{count:,} {unit}" for count, unit in parts if count)


def hold_lines(mark: Mark) -> Iterator[str]:
    now = time.time()
    for name, hold in sorted(holds_of(mark).items()):
        line = f"{name}: {hold.reason or 'no reason given'}" + (f", by {hold.by}" if hold.by else "")
        line += f", for {age(hold.since)}" if hold.since else ""
        if hold.until:
            line += f", expires in {age(2 * now - hold.until)}" if hold.until > now else ", expired"
        yield line


def overwritten(verdict: Verdict) -> str:
    """Said of operator's taints that Dynamo's routers don't see."""
    lost = unapplied_taints(verdict)
    return f" (Dynamo's routers don't see {listed(lost)})" if lost else ""


def describe_changes(older: Snapshot, changes: Changes) -> Iterator[str]:
    for name, entry in sorted(changes.entries().items()):
        match entry:
            case None:
                yield f"- {name} left"
            case Group():
                yield f"~ {name} is ready" if entry.ready else f"! {name} has {entry.lacks}"
            case Manifest():
                yield f"~ {name} " + ("was lost by etcd" if entry.unconfirmed else f"declares {declaration(entry)}")
            case Exclusion():
                yield f"! {name} is {entry.state}: {entry.reason}"
            case Worker() if name in changes.added:
                yield f"+ {name} serves {entry.model} at {entry.url}"
            case Worker():
                yield f"~ {name} {_difference(older.workers[name], entry)}"


def _difference(old: Worker, new: Worker) -> str:
    changed = []
    for field in ("url", "model", "taints", "adapters", "weight", "incarnation", "unconfirmed"):
        if (value := getattr(new, field)) != getattr(old, field):
            changed.append(f"{field}: {listed(value) or 'none' if isinstance(value, frozenset) else value}")
    return "; ".join(changed) or "changed its card or labels"
