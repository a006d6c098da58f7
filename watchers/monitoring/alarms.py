"""Transitions that an operator should hear of, each reported once, as a log line and a span event."""

from collections import Counter
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import NamedTuple

from rollbook.discovery._support.telemetry import log, tracer
from rollbook.discovery.registrar.desired import takes_traffic

from ..fleet.entries import Exclusion, Verdict, Worker, duty
from ..fleet.snapshot import Snapshot
from ..watching import Watch


class Alarm(NamedTuple):
    kind: str
    subject: str
    message: str


class Alarms:
    """Turns successive snapshots into alarms."""

    def __init__(self, first: Snapshot) -> None:
        self._seen = first
        self._serving = Counter(map(duty, first.workers.values()))

    def advance(self, snapshot: Snapshot, signed_off: Set[str]) -> list[Alarm]:
        older, self._seen = self._seen, snapshot
        changes = snapshot.changes_since(older)
        alarms = []
        how_lost = "its lease ended, and it never signed off" if older.status == "live" else "it left during an outage"
        for name, entry in changes.entries().items():
            vanished = entry is None or _only_a_mark(snapshot, name)
            if vanished and name not in signed_off and _had_instance(older.get(name)):
                alarms.append(Alarm("worker_lost", name, how_lost))
        for name, exclusion in changes.excluded.items():
            if exclusion and _engine_failed(older.get(name), exclusion):
                alarms.append(Alarm("engine_unhealthy", name, exclusion.reason))
        for name, group in changes.groups.items():
            if group and not group.ready and name in older.groups and older.groups[name].ready:
                alarms.append(Alarm("group_broken", name, group.lacks))
        left = [duty(older.workers[name]) for name in (*changes.removed, *changes.updated)]
        self._serving.update(map(duty, (*changes.added.values(), *changes.updated.values())))
        self._serving.subtract(left)
        for each in dict.fromkeys(left):
            if not self._serving[each]:
                del self._serving[each]
                namespace, model, role = each
                alarms.append(Alarm("role_lost", model, f"its last {role} worker in {namespace} has left"))
        return alarms


def _engine_failed(was: Verdict | None, now: Exclusion) -> bool:
    before = was.lifecycle.state if was and was.lifecycle else None
    after = now.lifecycle.state if now.lifecycle else None
    return after != before and (after == "unhealthy" or (after == "gone" and before in ("ready", "paused")))


def _had_instance(verdict: Verdict | None) -> bool:
    """Without one, signing off and expiring leave the same trace."""
    if isinstance(verdict, Exclusion) and verdict.lifecycle:
        return verdict.state == "waiting" and takes_traffic(verdict.lifecycle, verdict.mark)
    return isinstance(verdict, Worker)


def _only_a_mark(snapshot: Snapshot, name: str) -> bool:
    left = snapshot.excluded.get(name)
    return left is not None and left.state == "gone" and left.lifecycle is None


@contextmanager
def alarms(fleet: Watch) -> Iterator[None]:
    """Report the fleet's alarms for the block. The watch must be on etcd itself, with no selector."""
    tracker = Alarms(fleet.current)

    def report(snapshot: Snapshot) -> None:
        for alarm in tracker.advance(snapshot, fleet.view.upstream.signed_off):
            log.warning("alarm %s: %r: %r", *alarm)
            with tracer.start_as_current_span("rollbook.alarm") as span:
                span.add_event(f"rollbook.{alarm.kind}", {"subject": alarm.subject, "message": alarm.message})

    with fleet.view.listening(report):
        yield
