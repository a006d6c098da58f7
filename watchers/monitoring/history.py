"""What a server remembers of its fleet beyond the present snapshot."""

import time
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping

from msgspec.structs import replace

from rollbook.discovery.format.frozen import NOTHING

from ..fleet.entries import (
    Duty,
    ModelKey,
    Verdict,
    Worker,
    duty_of,
    group_name_of,
    has_departed,
    last_words_of,
    names_of,
    namespace_of,
    since,
    state_of,
)
from ..fleet.model_reports import Cause, Memory, ModelReport, model_reports
from ..fleet.snapshot import Changes, Snapshot
from .alarms import Alarm, Alarms, report_alarm
from .event_export import export_event
from .event_log import EventLog
from .event_rule import manifest_event, subject, worker_events
from .events import ENDS, Event
from .model_memory import ModelMemory

_LARGEST_TOLD_GROUP = 16
_MOST_DEPARTED = 10_000


class History:
    """Follows one view, and keeps its events, the models that it has had, and when each worker entered its state.

    A change costs the same however large the fleet is. All of it is in memory, and begins with a `gap`.
    `models`, `remembered` and `since` may be called from any thread.
    """

    def __init__(self, first: Snapshot, clock: Callable[[], float] = time.time) -> None:
        self.events = EventLog()
        self._clock = clock
        self._seen = first
        self._edition: object = None
        self._alarms, self._models = Alarms(first), ModelMemory(first)
        self._entered: dict[str, tuple[str, float]] = {}
        self._last_models: OrderedDict[str, tuple[str, str]] = OrderedDict()  # With the role, of workers that went.
        self._declared: dict[ModelKey, float] = {}  # When, for models that have had no worker since.
        crashes = sorted((words.time, each.name) for each in first.verdicts() if (words := last_words_of(each)))
        told = (worker_events(None, first.get(name), is_lost=False, is_late=True)[0] for _, name in crashes)
        self._record([replace(event, time=when) for event, (when, _) in zip(told, crashes, strict=True)])
        self._record([Event(kind="gap", message="the log begins; before this, it has only last words", began=0)])
        self._note_gap(first, clock())

    def models(self, snapshot: Snapshot) -> list[ModelReport]:
        """The models of the view or of a narrowed one, with those that are only remembered as not ready."""
        return [
            each if each.since or each.ready else replace(each, since=self._declared.get((each.namespace, each.name)))
            for each in model_reports(snapshot, self.remembered())
        ]

    @property
    def edition(self) -> object:
        """It is another object once `models` may differ for the same snapshot. Keep it with a rendering."""
        if (state := (self.events.end, self._clock() // 60)) != self._edition:
            self._edition = state
        return self._edition

    def remembered(self) -> dict[Duty, Memory]:
        return self._models.recall(self._clock())

    def since(self, verdict: Verdict) -> float | None:
        """When the worker entered its state: as it was seen to, or else as its records say."""
        state, when = self._entered.get(verdict.name, ("", 0))
        return when if state == state_of(verdict) else since(verdict)

    def forget(self, is_meant: Callable[[str, str], bool]) -> list[ModelKey]:
        """Stop listing the roles that are only remembered, of the models meant. Those are namespaces and names."""
        duties = [each for each in self._models.absent() if is_meant(*each[:2])]
        for duty in duties:
            self._models.forget(duty)
        forgotten = sorted({duty[:2] for duty in duties})
        self._record([Event(kind="model", message="pruned", namespace=each[0], model=each[1]) for each in forgotten])
        return forgotten

    def sound(self, kind: str, subject: str, message: str) -> None:
        """Raise an alarm that no snapshot shows."""
        report_alarm(Alarm(kind, subject, message, ""))
        self._record([Event(kind="alarm", message=f"{kind}: {message}", alarm=kind)])

    def advance(
        self,
        snapshot: Snapshot,
        lost: Container[str],
        unmarked_by: Mapping[str, str] = NOTHING,
        changes: Changes | None = None,
    ) -> None:
        """It also reports the alarms. `changes` are those since the last snapshot, if the caller has them already."""
        older, self._seen, now = self._seen, snapshot, self._clock()
        changes = changes or snapshot.changes_since(older)
        is_late = older.status != "live"
        pairs = {name: (older.get(name), snapshot.get(name)) for name in sorted(changes.verdict_names())}
        served = self._models.advance(pairs.values(), now)
        events: list[Event] = []
        if snapshot.status != older.status:
            self._note_gap(snapshot, now)
        for name, (was, new) in pairs.items():
            self._time_state(name, was, new, None if is_late else now)
            if _only_follows_a_large_group(was, new):
                continue
            told = worker_events(was, new, is_lost=name in lost, is_late=is_late, unmarked_by=unmarked_by.get(name, ""))
            events += (self._with_its_model(each, older) for each in told)
        for each in events:
            if each.kind in ENDS:
                cause = Cause(each.worker, each.url, each.kind, each.message, now)
                self._models.blame((each.namespace, each.model, each.role), cause)
        for was, _ in pairs.values() if self._declared else ():
            if isinstance(was, Worker):
                for model in names_of(was):
                    self._declared.pop((was.namespace, model), None)
        for namespace, model, role in served:
            message = f"has a routable {role} worker"
            events.append(Event(kind="model", message=message, namespace=namespace, model=model, role=role))
        undeclared = set()
        for name, manifest in changes.manifests.items():
            before = older.manifests.get(name)
            events += filter(None, [manifest_event(before, manifest or snapshot.get(name))])
            if manifest and not before:
                self._declared[manifest.namespace, manifest.model] = now
            elif before and not manifest:
                self._declared.pop((before.namespace, before.model), None)
            if before and not (manifest or before.unconfirmed or is_late or snapshot.get(name)):
                undeclared.add((before.namespace, before.model))
        for alarm in self._alarms.advance(snapshot, lost, changes):
            report_alarm(alarm)
            events.append(_alarm_event(alarm, older, snapshot))
        self._record(events)
        if undeclared:
            self.forget(lambda *model: model in undeclared)

    def _with_its_model(self, event: Event, older: Snapshot) -> Event:
        """One that is headless or still loads tells none. It is taken to have its leader's, or the one that it had."""
        group = None if event.model else older.groups.get(group_name_of(older.get(event.worker)))
        if duty := group and (leader := older.get(group.members[0])) and duty_of(leader):
            event = replace(event, model=duty[1], role=duty[2])
        if event.model and event.kind in ENDS:
            self._last_models[event.worker] = event.model, event.role
            if len(self._last_models) > _MOST_DEPARTED:
                self._last_models.popitem(last=False)
        if event.model or event.worker not in self._last_models:
            return event
        model, role = self._last_models[event.worker]
        return replace(event, model=model, role=role)

    def _note_gap(self, snapshot: Snapshot, now: float) -> None:
        if snapshot.status == "stale":
            message = f"a gap begins, since the view is stale: {snapshot.error}"
            self.events.open_gap = self._record([Event(kind="gap", message=message)])[0]
        elif snapshot.status == "live" and (gap := self.events.open_gap):
            message = f"a gap of {now - gap.time:,.0f} s ends; what changed in it is told late, and merged"
            self._record([Event(kind="gap", message=message, began=gap.time)])
            self.events.open_gap = None

    def _time_state(self, name: str, was: Verdict | None, new: Verdict | None, when: float | None) -> None:
        if new is None or was is None or state_of(was) != state_of(new):
            self._entered.pop(name, None)
            if new and when and not (has_departed(new) and last_words_of(new)):
                self._entered[name] = state_of(new), when

    def _record(self, events: list[Event]) -> list[Event]:
        kept = self.events.add(events, self._seen.revision) if events else []
        for event in kept:
            export_event(event)
        return kept


def _only_follows_a_large_group(was: Verdict | None, now: Verdict | None) -> bool:
    """An event for each member that waits, or stops waiting, would soon fill the log. The cause has its own."""
    if not (was and now and now.lifecycle and now.lifecycle.group and was.lifecycle is now.lifecycle):
        return False
    return (
        now.lifecycle.group.expected > _LARGEST_TOLD_GROUP
        and was.mark == now.mark
        and "waiting" in map(state_of, (was, now))
    )


def _alarm_event(alarm: Alarm, older: Snapshot, snapshot: Snapshot) -> Event:
    name, message = alarm.about, f"{alarm.kind}: {alarm.message}"
    if manifest := snapshot.manifests.get(name):
        return Event(
            kind="alarm", message=message, alarm=alarm.kind, namespace=manifest.namespace, model=manifest.model
        )
    if group := older.groups.get(name):
        name = next((each for each in group.members if older.get(each)), name)
    was, new = older.get(name), snapshot.get(name)
    fields = subject(was, new) if was or new else {"worker": name, "namespace": namespace_of(name)}
    return Event(kind="alarm", message=message, alarm=alarm.kind, **fields)
