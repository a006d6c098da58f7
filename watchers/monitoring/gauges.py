"""Metrics of the views in this process. They are read when an exporter asks, so events pay nothing."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from opentelemetry.metrics import CallbackOptions, Observation

from rollbook.discovery._support.telemetry import meter

from ..fleet.snapshot import Snapshot
from ..sources.publisher import Publisher

# Keeps the number of series bounded.
_MOST_SCOPES = 32

_views: dict[Publisher, str] = {}


@contextmanager
def gauged(scope: str, view: Publisher) -> Iterator[None]:
    _views[view] = scope
    try:
        yield
    finally:
        del _views[view]


def count_states(snapshot: Snapshot) -> Counter[str]:
    """Workers and bad records by state."""
    counts = Counter[str](ready=len(snapshot.workers))
    counts.update(each.state for each in snapshot.excluded.values())
    return counts


def _synced() -> Iterable[tuple[str, Publisher]]:
    by_scope = {scope: view for view, scope in _views.copy().items() if view.synced}
    return sorted(by_scope.items())[:_MOST_SCOPES]


def _workers(_: CallbackOptions) -> Iterator[Observation]:
    for scope, view in _synced():
        for state, count in count_states(view.current).items():
            yield Observation(count, {"scope": scope, "state": state})


def _exclusions(_: CallbackOptions) -> Iterator[Observation]:
    for scope, view in _synced():
        yield Observation(len(view.current.excluded), {"scope": scope})


def _staleness(_: CallbackOptions) -> Iterator[Observation]:
    for scope, view in _synced():
        yield Observation(time.time() - view.upstream.confirmed_at, {"scope": scope})


meter.create_observable_gauge("rollbook.workers", [_workers], "{worker}", "Workers by state")
meter.create_observable_gauge("rollbook.exclusions", [_exclusions], "{entry}", "What is stored but not routable")
meter.create_observable_gauge("rollbook.watch.staleness", [_staleness], "s", "Time since etcd confirmed the view")
