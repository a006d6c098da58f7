"""What share of the traffic each worker is due. The pool and every output apply this one rule.

A model's workers of one role fall into parts: one for each split of its manifest, and the rest. A split gets its
percentage however many workers it has, and the workers of a part divide its traffic by their weights.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from .entries import Worker
from .selector import Selector
from .snapshot import Snapshot


class Part(NamedTuple):
    duty: tuple[str, ...]
    split: int
    """Its place in the manifest. The rest come after the last."""
    percent: float | None
    """None for the rest."""


UNSPLIT = Part((), 0, None)
"""The workers of all models that have no splits."""


def shares(snapshot: Snapshot, workers: Iterable[Worker] | None = None, model: str | None = None) -> dict[str, float]:
    """Of the requests that these workers could take, the fraction that each is due, by name.

    By default they are all the routable ones. The fractions add up to 1. One is 0 only under a split of 0%, or
    where the splits leave nothing for the rest. `model` is what the requests ask for: an alias or an adapter may
    have splits of its own.
    """
    listed = list(snapshot.workers.values() if workers is None else workers)
    weights = [each.weight for each in listed]
    if not any(each.splits for each in snapshot.manifests.values()):
        total = sum(weights)
        return {worker.name: weight / total for worker, weight in zip(listed, weights, strict=True)}
    parts, totals = [part_of(each, snapshot, model) for each in listed], defaultdict[Part, float](float)
    for part, weight in zip(parts, weights, strict=True):
        totals[part] += weight
    due, placed = divide(totals), zip(listed, parts, weights, strict=True)
    return {worker.name: due[part] * weight / totals[part] for worker, part, weight in placed}


def part_of(worker: Worker, snapshot: Snapshot, model: str | None) -> Part:
    """The first split that matches the worker takes it."""
    for name in (model or worker.model, worker.model) if snapshot.manifests else ():
        if (manifest := snapshot.manifest(worker.namespace, name)) and manifest.splits:
            duty = worker.namespace, name, worker.role
            for place, split in enumerate(manifest.splits):
                if _selector(split.where).matches(worker):
                    return Part(duty, place, split.percent)
            return Part(duty, len(manifest.splits), None)
    return UNSPLIT


def divide(weights: Mapping[Part, float]) -> dict[Part, float]:
    """Each part's fraction, given the parts that have workers, and the sum of the weights in each."""
    by_duty = defaultdict[tuple[str, ...], list[Part]](list)
    for part in weights:
        by_duty[part.duty].append(part)
    total, due = sum(weights.values()), dict[Part, float]()
    for parts in by_duty.values():
        rest = max(0, round(100 - sum(part.percent or 0 for part in parts), 9))
        claims = [rest if part.percent is None else part.percent for part in parts]
        if not any(claims):  # Serving comes before a split of 0%.
            claims = [weights[part] for part in parts]
        scale = sum(weights[part] for part in parts) / total / sum(claims)
        due |= {part: claim * scale for part, claim in zip(parts, claims, strict=True)}
    return due


_selector = lru_cache(maxsize=4096)(Selector.parse)
