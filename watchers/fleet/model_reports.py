"""What an operator asks of each model: whether it is down, why, and since when."""

import heapq
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from .declared import by_model
from .entries import (
    Capacity,
    Duty,
    Exclusion,
    ModelKey,
    address_of,
    duty_of,
    group_name_of,
    last_words_of,
    namespace_of,
    since,
)
from .readiness import Model, models
from .snapshot import Snapshot

MOST_CAUSES = 3
# What keeps a worker out without being the root of it comes last.
_RANKS = {"gone": 3, "unhealthy": 3, "invalid": 3, "waiting": 0, "headless": 0}


class Cause(Struct, frozen=True, gc=False):
    """A worker that would serve a model, and doesn't."""

    worker: str
    url: str
    state: str
    """An exclusion's, or for a worker that is no longer stored, the kind of the event by which it went."""
    reason: str
    since: float | None


class ModelReport(Model, frozen=True):
    since: float | None = None
    """When it became ready, or stopped being so. None if that is not known."""
    causes: tuple[Cause, ...] = ()
    """For a model that is not ready or below its minimum: up to three, the gravest and latest first."""

    @property
    def is_well(self) -> bool:
        """It is ready and at its minimum, or that is 0."""
        return self.min_ready == 0 or (self.ready and not self.below_minimum)


class Memory(NamedTuple):
    """What a server remembers of one role of a model."""

    is_served: bool
    since: float | None
    """When it got its first routable worker, or lost its last."""
    cause: Cause | None = None
    """The last worker that went for good."""


def model_reports(snapshot: Snapshot, remembered: Mapping[Duty, Memory] | None = None) -> list[ModelReport]:
    """Every model that has a card, a manifest or last words, or is remembered."""
    judged = {(each.namespace, each.name): each for each in models(snapshot)}
    out: dict[ModelKey, list[Exclusion]] = {}
    group_duties = {_group_of(each): duty for each in snapshot.excluded.values() if (duty := duty_of(each))}
    group_duties.pop("", None)
    for exclusion in snapshot.excluded.values():
        if exclusion.state != "headless" and (duty := duty_of(exclusion) or group_duties.get(_group_of(exclusion))):
            out.setdefault(duty[:2], []).append(exclusion)
    for key, workers in by_model(snapshot, snapshot._idle_workers()).items() if snapshot.manifests else ():
        out.setdefault(key, [snapshot.excluded[each.name] for each in workers])  # For a declared alias or adapter.
    memories: dict[ModelKey, list[Memory]] = {}
    for duty, memory in (remembered or {}).items():
        if snapshot._shows_all_of(*duty[:2]):
            memories.setdefault(duty[:2], []).append(memory)
    suspects: dict[str, list[Exclusion]] = {}
    for exclusion in _crashed_unnamed(snapshot):
        suspects.setdefault(namespace_of(exclusion.name), []).append(exclusion)
    return [
        _report(
            snapshot,
            judged.get(key) or _without_workers(*key),
            out.get(key, []),
            memories.get(key, []),
            suspects.get(key[0], []),
        )
        for key in sorted(judged.keys() | out.keys() | memories.keys())
    ]


def unplaced_crashes(snapshot: Snapshot, reports: Iterable[ModelReport]) -> list[Cause]:
    """Those of engines that told no model, as on a bad flag, and that are no model's cause either."""
    placed = {cause.worker for each in reports for cause in each.causes}
    return [cause_of(each) for each in _crashed_unnamed(snapshot) if each.name not in placed]


def _crashed_unnamed(snapshot: Snapshot) -> list[Exclusion]:
    out = (each for each in snapshot.excluded.values() if each.state in ("gone", "starting"))
    found = (each for each in out if last_words_of(each) and not duty_of(each))
    return sorted(found, key=lambda each: (-(since(each) or 0), each.name))


def _group_of(exclusion: Exclusion) -> str:
    return exclusion.last_words.group if exclusion.last_words else group_name_of(exclusion)


def cause_of(exclusion: Exclusion) -> Cause:
    words, reason = last_words_of(exclusion), exclusion.reason
    if words and exclusion.state == "starting":
        reason = f"{reason}; before that, {words}"
    return Cause(exclusion.name, address_of(exclusion), exclusion.state, reason, since(exclusion))


def _without_workers(namespace: str, name: str) -> Model:
    return Model(namespace, name, False, ("no worker is routable",), {}, Capacity(), ())


def _tells_its_model(snapshot: Snapshot, worker: str) -> bool:
    return bool((verdict := snapshot.get(worker)) and duty_of(verdict))


def _report(
    snapshot: Snapshot, model: Model, out: list[Exclusion], memories: list[Memory], suspects: list[Exclusion]
) -> ModelReport:
    causes: list[Cause] = []
    if model.below_minimum or not model.ready:
        gravest = heapq.nlargest(MOST_CAUSES, out, key=lambda each: (_RANKS.get(each.state, 1), since(each) or 0))
        departed = [each.cause for each in memories if each.cause and not _tells_its_model(snapshot, each.cause.worker)]
        departed = [cause for cause in departed if all(cause.worker != each.name for each in gravest)]
        causes = [*map(cause_of, gravest), *departed][:MOST_CAUSES] or [
            replace(cause, reason=f"{cause.reason}; it has told no model, and may be this one's")
            for cause in map(cause_of, suspects[:MOST_CAUSES])
        ]
    if memories:
        times = [each.since for each in memories if each.is_served == model.ready]
    else:
        times = [] if model.roles else list(map(since, out))
    return ModelReport(**asdict(model), since=max(filter(None, times), default=None), causes=tuple(causes))
