"""The work on a whole snapshot that every open page shares."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rollbook.discovery.format.holds import holds_of

from ...fleet.entries import Exclusion, ModelKey, Verdict, address_of, as_worker, duty_of, state_of
from ...fleet.model_reports import ModelReport
from ...fleet.snapshot import Snapshot
from ...monitoring.events import Event
from ...monitoring.history import History
from .filtering import searchable

# Readiness is judged over the whole fleet, so a large one that keeps changing is surveyed less often.
_REST_PER_SECOND_OF_WORK = 10
_LONGEST_REST = 2
_LONGEST_USE = 60  # Remembered models expire with no new snapshot.
_FAILURES = "unhealthy", "gone", "invalid"
_BY_DESIGN = "headless", "helper"


class Item(NamedTuple):
    verdict: Verdict
    model: ModelKey | None
    text: str
    """What free text is looked for in."""


class Survey:
    """A snapshot's workers and models, the gravest first, and the events that led to it, the newest first."""

    def __init__(self, snapshot: Snapshot, history: History, events: Sequence[Event], older: "Survey | None") -> None:
        started = time.monotonic()
        self.snapshot, self.events = snapshot, events[::-1]
        told = older.event_texts if older else {}
        self.event_texts: Mapping[int, str] = {each.number: told.get(each.number) or _text(each) for each in events}
        known = older._items if older else {}
        self._items: Mapping[str, Item] = {each.name: _item(each, known.get(each.name)) for each in snapshot.verdicts()}

        def gravity(name: str) -> tuple[bool, bool, float, str]:
            exclusion = snapshot.excluded[name]
            return (
                exclusion.state not in _FAILURES,
                exclusion.state in _BY_DESIGN,
                -(history.since(exclusion) or 0),
                name,
            )

        self.workers: Sequence[Item] = [self._items[name] for name in sorted(snapshot.workers)]
        self.excluded: Sequence[Item] = [self._items[name] for name in sorted(snapshot.excluded, key=gravity)]
        self.models: Sequence[ModelReport] = sorted(history.models(snapshot), key=_gravity_of_model)
        self._made_at = time.monotonic()
        self._rest = min(_LONGEST_REST, _REST_PER_SECOND_OF_WORK * (self._made_at - started))

    def will_do_for(self, snapshot: Snapshot, events_end: int) -> bool:
        is_current = snapshot is self.snapshot and events_end == self.events[0].number
        return time.monotonic() - self._made_at < (_LONGEST_USE if is_current else self._rest)


def _gravity_of_model(model: ModelReport) -> tuple[bool, bool, bool, float]:
    return model.is_well, model.ready, not model.below_minimum, 0 if model.ready else -(model.since or 0)


def _item(verdict: Verdict, known: Item | None) -> Item:
    if known and known.verdict is verdict:
        return known
    duty, texts = duty_of(verdict), [verdict.name, address_of(verdict), state_of(verdict)]
    if worker := as_worker(verdict):
        texts += *worker.aliases, *worker.taints, *worker.adapters
    if verdict.lifecycle:
        texts += map("=".join, verdict.lifecycle.labels.items())
    if isinstance(verdict, Exclusion):
        texts += verdict.reason, *(f"{name} {hold.by} {hold.reason}" for name, hold in holds_of(verdict.mark).items())
    return Item(verdict, duty and duty[:2], searchable(*texts, *(duty or ())))


def _text(event: Event) -> str:
    return searchable(event.kind, event.message, event.worker, event.url, event.namespace, event.model, event.by)
