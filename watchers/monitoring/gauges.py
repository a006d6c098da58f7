"""Metrics of the views in this process. They are read when an exporter asks, so events pay nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator

from opentelemetry.metrics import CallbackOptions, Observation

from rollbook.discovery._support.telemetry import meter

from ..fleet.snapshot import Snapshot
from ..sources.publisher import Publisher
from ..sources.replica import RUNNING

# Keeps the number of series bounded.
_MOST_SCOPES = 32


def count_states(snapshot: Snapshot) -> Counter[str]:
    """Workers and bad records by state."""
    counts = Counter[str](ready=len(snapshot.workers))
    counts.update(each.state for each in snapshot.excluded.values())
    return counts


def _synced() -> Iterable[tuple[str, Publisher]]:
    by_scope = {scope: replica.view for replica, scope in RUNNING.copy().items() if replica.view.has_published}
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
        yield Observation(view.upstream.unconfirmed_for, {"scope": scope})


meter.create_observable_gauge("rollbook.workers", [_workers], "{worker}", "Workers by state")
meter.create_observable_gauge("rollbook.exclusions", [_exclusions], "{entry}", "What is stored but not routable")
meter.create_observable_gauge("rollbook.watch.staleness", [_staleness], "s", "Time since etcd confirmed the view")
