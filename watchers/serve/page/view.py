"""What one page shows: a survey, narrowed by the page's filter, with each list cut to its length."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.keys import overlap, parse_scope

from ...control.frontends import Listed
from ...fleet.entries import Exclusion, ModelKey, Verdict, group_name_of
from ...fleet.model_reports import unplaced_crashes
from ...monitoring.history import History
from ...outputs.snapshot_json import Document
from . import rows
from .drains import drain_began, waiting_for
from .filtering import MOST_TERMS, Filter, terms_of
from .survey import Item, Survey

T = TypeVar("T")

MOST_ROWS = 10_000
_FIRST_ROWS = {"workers": 25, "models": 20}
_FIRST_ROWS_OF_OTHERS = 10
_MOST_EVENTS_OF_A_WORKER = 50


class Asked(NamedTuple):
    filter_text: str
    worker: str
    """The one whose details are open."""
    limits: Mapping[str, int]


class Known(NamedTuple):
    survey: Survey
    history: History
    frontends: Sequence[Listed] | None
    """None if they can't be listed."""
    roll_call: Callable[[Verdict], int]
    """The revision that frontends must have applied before they have let go of a worker."""


def view_document(known: Known, asked: Asked) -> Document:
    """A filter with a mistake hides nothing. Readiness and the headline's counts are always the whole fleet's."""
    try:
        wanted, error = Filter.parse(asked.filter_text), ""
    except InvalidInput as mistake:
        wanted, error = Filter(), str(mistake)
    terms, models = terms_of(asked.filter_text), known.survey.models
    removals = [
        {"term": term, "without": " ".join(terms[:place] + terms[place + 1 :])}
        for place, term in enumerate(terms[:MOST_TERMS])
    ]
    return {
        "revision": known.survey.snapshot.revision,
        "filter": {"text": asked.filter_text, "terms": removals, "error": error},
        "down": sum(not (each.ready or each.is_well) for each in models),
        "idle": sum(each.is_well and not each.ready for each in models),
        "below_minimum": sum(each.ready and bool(each.below_minimum) for each in models),
        "sections": _Sections(known, wanted, asked.limits).all(),
        "worker": _worker(known, asked.worker) if asked.worker else None,
    }


def _worker(known: Known, name: str) -> Document:
    snapshot, events = (
        known.survey.snapshot,
        [each for each in known.survey.events if each.worker == name or each.kind == "gap"],
    )
    verdict = snapshot.get(name)
    return {
        "name": name,
        "found": verdict and rows.worker_details(snapshot, verdict, known.history.since(verdict)),
        "events": list(map(rows.event_row, events[:_MOST_EVENTS_OF_A_WORKER])),
    }


class _Sections:
    """The filter picks workers. A model, group or event is shown if it concerns one of those, or matches by itself."""

    def __init__(self, known: Known, wanted: Filter, limits: Mapping[str, int]) -> None:
        self._known, self._survey, self._wanted, self._limits = known, known.survey, wanted, limits
        self._now = time.time()
        workers, excluded = self._narrowed(self._survey.workers), self._narrowed(self._survey.excluded)
        self._picked = [*workers, *excluded]
        self._picked_models = {each.model for each in self._picked}
        self._workers = [] if wanted.ready is False else workers
        self._excluded = [] if wanted.ready else excluded
        self._models = [
            each
            for each in self._survey.models
            if wanted.ready in (None, each.ready) and self._shows_model(each.namespace, each.name, *each.lacks)
        ]
        self._listed = known.frontends or ()
        self._frontends = [each for each in self._listed if self._shows_frontend(each)]

    def all(self) -> Document:
        known, survey = self._known, self._survey
        manifests = [each for _, each in sorted(survey.snapshot.manifests.items())]
        declared = [each for each in manifests if self._shows_model(each.namespace, each.model)]
        frontends = self._cut("frontends", self._frontends, len(self._listed), rows.frontend_row)
        sections = {
            "workers": self._cut("workers", self._workers, len(survey.workers), self._worker_row),
            "excluded": self._cut("excluded", self._excluded, len(survey.excluded), self._worker_row),
            "models": self._cut("models", self._models, len(survey.models), rows.model_row),
            "manifests": self._cut("manifests", declared, len(manifests), rows.manifest_row),
            "frontends": frontends | {"unknown": known.frontends is None},
        }
        others = {"problems": self._problems, "drains": self._drains, "groups": self._groups, "events": self._events}
        return sections | {name: make() for name, make in others.items()}

    def _narrowed(self, items: Sequence[Item]) -> Sequence[Item]:
        for word in self._wanted.words:
            items = [each for each in items if word in each.text]
        return [each for each in items if self._wanted.admits(each.verdict)] if self._wanted.has_conditions else items

    def _shows_model(self, namespace: str, model: str, *texts: str) -> bool:
        matches_alone = self._wanted.admits_model(namespace, model) and self._wanted.finds(namespace, model, *texts)
        return matches_alone or (namespace, model) in self._picked_models

    def _shows_frontend(self, listed: Listed) -> bool:
        frontend = listed.frontend
        return overlap(self._wanted.scope, parse_scope(frontend.scope)) and self._wanted.finds(
            str(frontend), frontend.scope
        )

    def _cut(self, name: str, matching: Sequence[T], total: int, row: Callable[[T], Document]) -> Document:
        limit = min(MOST_ROWS, self._limits.get(name) or _FIRST_ROWS.get(name, _FIRST_ROWS_OF_OTHERS))
        return {"rows": list(map(row, matching[:limit])), "matching": len(matching), "total": total}

    def _worker_row(self, item: Item) -> Document:
        return rows.worker_row(item.verdict, self._known.history.since(item.verdict))

    def _problems(self) -> Document:
        out: dict[ModelKey | None, list[Exclusion]] = {}
        for verdict, model, _ in self._survey.excluded:
            if isinstance(verdict, Exclusion) and verdict.state != "headless":
                out.setdefault(model, []).append(verdict)
        troubled = [each for each in self._models if not each.is_well]
        found = [rows.model_problem(each, out.get((each.namespace, each.name), ())) for each in troubled]
        crashes = unplaced_crashes(self._survey.snapshot, self._survey.models)
        shown = {each.verdict.name for each in self._excluded}
        found += (rows.crash_problem(each) for each in crashes if each.worker in shown)
        found += filter(None, (rows.frontend_problem(each, self._now) for each in self._frontends))
        total = len(crashes) + sum(not each.is_well for each in self._survey.models)
        total += sum(bool(rows.frontend_problem(each, self._now)) for each in self._listed)
        return self._cut("problems", found, total, dict)

    def _drains(self) -> Document:
        frontends = [each.frontend for each in self._listed]
        running = {
            verdict.name: rows.worker_row(verdict, drain_began(verdict)) | {"waiting_for": waits}
            for verdict, _, _ in self._survey.excluded
            if drain_began(verdict) and (waits := waiting_for(verdict, self._known.roll_call(verdict), frontends))
        }
        shown = [running[each.verdict.name] for each in self._excluded if each.verdict.name in running]
        return self._cut("drains", shown, len(running), dict)

    def _groups(self) -> Document:
        groups = self._survey.snapshot.groups
        names = {group_name_of(each.verdict) for each in self._picked} if groups else ()
        shown = [
            each
            for each in groups.values()
            if self._wanted.ready in (None, each.ready)
            and (each.name in names or (not self._wanted.has_conditions and self._wanted.finds(each.name)))
        ]
        shown.sort(key=lambda each: (each.ready, each.name))
        return self._cut("groups", shown, len(groups), rows.group_row)

    def _events(self) -> Document:
        """A gap concerns everything."""
        wanted, events, texts = self._wanted, self._survey.events, self._survey.event_texts
        if wanted == Filter():
            return self._cut("events", events, len(events), rows.event_row)
        names = {each.verdict.name for each in (*self._workers, *self._excluded)}
        models = {(each.namespace, each.name) for each in self._models}
        found: Collection[int] = texts.keys()
        for word in wanted.words:
            found = {number for number in found if word in texts[number]}

        @cache
        def may_match_alone(*model: str) -> bool:
            return wanted.admits_model(*model) and (wanted.ready is None or model in models)

        shown = [
            each
            for each in events
            if (each.worker in names if each.worker else each.kind == "gap" or (each.namespace, each.model) in models)
            or (each.number in found and may_match_alone(each.namespace, each.model))
        ]
        return self._cut("events", shown, len(events), rows.event_row)
