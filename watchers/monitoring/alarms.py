"""Transitions that an operator should hear of, each reported once, as a log line and a span event."""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rollbook.discovery._support.telemetry import log, tracer
from rollbook.discovery.format.records import is_cordoned
from rollbook.discovery.registrar.desired import takes_traffic

from ..fleet.entries import Exclusion, Verdict, Worker, duty, has_departed, last_words_of
from ..fleet.snapshot import Changes, Snapshot
from ..watching import Watch


class Alarm(NamedTuple):
    kind: str
    subject: str
    message: str
    about: str
    """The name of the entry whose change raised it."""


class Alarms:
    """Turns successive snapshots into alarms, each once for each transition."""

    def __init__(self, first: Snapshot, narrowed: bool = False) -> None:
        self._narrowed = narrowed
        self._seen = first
        self._serving = Counter(map(duty, first.workers.values()))

    def advance(self, snapshot: Snapshot, lost: Container[str], changes: Changes | None = None) -> list[Alarm]:
        """`changes` are those since the last snapshot, if the caller has them already."""
        older, self._seen = self._seen, snapshot
        changes = changes or snapshot.changes_since(older)
        alarms = []
        relisted = older.status != "live" and snapshot.status == "live"
        for name, entry in changes.entries().items():
            if (was := older.get(name)) and not has_departed(was) and (entry is None or has_departed(entry)):
                if name in lost and (_had_instance(was) or not was.lifecycle):
                    alarms.append(Alarm("worker_lost", name, "its lease ended, and it never signed off", name))
                # Under a selector, it may only have stopped matching.
                elif (relisted or was.unconfirmed) and _had_instance(was) and not self._narrowed:
                    alarms.append(Alarm("worker_lost", name, "it left during an outage", name))
        for name, exclusion in changes.excluded.items():
            if exclusion and _engine_failed(older.get(name), exclusion):
                alarms.append(Alarm("engine_unhealthy", name, exclusion.reason, name))
        for name, group in changes.groups.items():
            if group and not group.ready and name in older.groups and older.groups[name].ready:
                alarms.append(Alarm("group_broken", name, group.lacks, name))
        for name, manifest in changes.manifests.items():
            if manifest and manifest.unconfirmed:
                alarms.append(Alarm("manifest_lost", name, "etcd has lost it; run `rollbook apply` again", name))
        left = {name: duty(older.workers[name]) for name in (*changes.removed, *changes.updated)}
        self._serving.update(map(duty, (*changes.added.values(), *changes.updated.values())))
        self._serving.subtract(left.values())
        for each, name in {each: name for name, each in left.items()}.items():
            if not self._serving[each]:
                del self._serving[each]
                namespace, model, role = each
                alarms.append(Alarm("role_lost", model, f"its last {role} worker in {namespace} has left", name))
        return alarms


def _engine_failed(was: Verdict | None, now: Exclusion) -> bool:
    before = was.lifecycle.state if was and was.lifecycle else None
    after = now.lifecycle.state if now.lifecycle else None
    if was and after == "gone" and before in ("ready", "paused"):
        # An engine is cordoned to be stopped or restarted. Only new last words show that it crashed instead.
        return not is_cordoned(now.mark) or last_words_of(now) not in (None, last_words_of(was))
    return after == "unhealthy" and after != before


def _had_instance(verdict: Verdict | None) -> bool:
    """Whether it was taking traffic, or would have been but for its group."""
    if isinstance(verdict, Exclusion) and verdict.lifecycle:
        return verdict.state == "waiting" and takes_traffic(verdict.lifecycle, verdict.mark)
    return isinstance(verdict, Worker)


@contextmanager
def alarms(fleet: Watch) -> Iterator[None]:
    """Report the fleet's alarms for the block. With a selector, they speak of the matching workers alone."""
    view = fleet._view
    tracker = Alarms(view.current, fleet.where.narrows)

    def report(snapshot: Snapshot) -> None:
        for alarm in tracker.advance(snapshot, view.upstream.lost):
            report_alarm(alarm)

    with view.listening(report):
        yield


def report_alarm(alarm: Alarm) -> None:
    log.warning("alarm %s: %r: %r", alarm.kind, alarm.subject, alarm.message)
    with tracer.start_as_current_span("rollbook.alarm") as span:
        span.add_event(f"rollbook.{alarm.kind}", {"subject": alarm.subject, "message": alarm.message})
