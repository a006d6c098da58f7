"""The server's `/metrics`. No family has more than a fixed number of series."""

import heapq
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge

from rollbook.discovery.format.holds import holds_of

from ..control.frontends import Listed
from ..fleet.declared import by_model
from ..fleet.entries import Capacity, ModelKey, duty_of, has_departed, last_words_of, namespace_of, unit_of
from ..fleet.model_reports import ModelReport
from ..fleet.snapshot import Snapshot
from ..monitoring.events import EventQuery, count_falls
from ..monitoring.gauges import count_states
from ..monitoring.history import History
from .admission import Admission
from .hub import Hub

MOST_MODELS = 1000
MOST_NAMED = 100
"""Of workers and of frontends: the worst."""
_FALLS_SECONDS = 900
_LONGEST_LABEL = 1024

_MODEL = "namespace", "model"
_ROLE = *_MODEL, "role"
_WORKER = "worker", *_MODEL


async def metrics_text(hub: Hub, admission: Admission) -> bytes:
    view = mirror.view if (mirror := hub.synced.value) else None
    gauges = [
        Gauge("rollbook_subscribers", "Streams and requests being served", admission.subscribers),
        Gauge("rollbook_synced", "1 once etcd has been listed", int(view is not None)),
        Gauge("rollbook_live", "1 while etcd confirms the view", int(bool(view and view.current.status == "live"))),
    ]
    if view is None:  # Before the first list, zero workers would be a lie.
        return _text(gauges)
    history = hub.history
    async with hub.feed() as feed:
        snapshot, of_fleet = await feed.encoder.render(_fleet_text, history, history.edition)
    falls = count_falls(history.events.query(EventQuery(since=time.time() - _FALLS_SECONDS)))
    gauges += (
        Gauge("rollbook_revision", "The view's etcd revision", snapshot.revision),
        Gauge("rollbook_staleness_seconds", "Time since etcd confirmed the view", view.upstream.unconfirmed_for),
        _gauge("worker_recent_falls", "Unplanned exits from service in 15 minutes", _WORKER, _worst(falls)),
        *_of_frontends(await hub.frontends()),
    )
    return _text(gauges) + of_fleet


def _fleet_text(snapshot: Snapshot, history: History, _: object) -> bytes:
    states = {(state,): count for state, count in count_states(snapshot).items()}
    reports = history.models(snapshot)
    shown = sorted(reports, key=lambda each: (each.is_well, each.min_ready is None))
    return _text(
        [
            _gauge("workers", "Workers and bad records by state", ["state"], states),
            Gauge("rollbook_models_omitted", "Models beyond the limit of series", len(shown[MOST_MODELS:])),
            *_of_models(snapshot, shown[:MOST_MODELS]),
            *_of_roles(snapshot, history, shown[:MOST_MODELS]),
            _of_cordons(snapshot),
        ]
    )


def _of_models(snapshot: Snapshot, reports: list[ModelReport]) -> Iterator[Gauge]:
    named = {(each.namespace, each.name): each for each in reports}
    yield _gauge("model_ready", "1 if it can serve", _MODEL, {key: each.ready for key, each in named.items()})
    causes = {}
    for key, report in named.items():
        for cause in report.causes[:1]:
            words = last_words_of(verdict) if (verdict := snapshot.get(cause.worker)) else None
            status = "" if words is None or words.exit_status is None else str(words.exit_status)
            causes[*key, cause.worker, cause.url, cause.state, status] = 1
    labels = *_MODEL, "worker", "url", "state", "exit_status"
    yield _gauge("model_cause_info", "The likeliest cause of a model being down or below its minimum", labels, causes)


def _of_roles(snapshot: Snapshot, history: History, reports: list[ModelReport]) -> Iterator[Gauge]:
    live = by_model(snapshot, snapshot.workers.values())
    idle = by_model(snapshot, snapshot._idle_workers())
    seen: dict[ModelKey, set[str]] = {}
    for namespace, model, role in history.remembered():
        seen.setdefault((namespace, model), set()).add(role)
    ready, minimum, seqs, blocks = (dict[tuple[str, ...], int]() for _ in range(4))
    for report in reports:
        key = report.namespace, report.name
        stored: set[str] = {each.role for each in (*live.get(key, ()), *idle.get(key, ()))}
        for role in stored | seen.get(key, set()) or {"aggregated"}:
            workers = [each for each in live.get(key, ()) if each.role == role]
            total = Capacity.sum(list(map(Capacity.of, workers)))
            ready[*key, role] = len(set(map(unit_of, workers)))
            for values, value in ((seqs, total.max_num_seqs), (blocks, total.total_kv_blocks)):
                if value or not workers:  # Else it is unknown.
                    values[*key, role] = value
            # A model that is ready without a role that it once had doesn't owe it a minimum.
            if report.min_ready is not None and (role in stored or not report.ready):
                minimum[*key, role] = report.min_ready
    yield _gauge("model_ready_workers", "Routable workers. A group counts as one", _ROLE, ready)
    yield _gauge("model_min_ready_workers", "The declared minimum", _ROLE, minimum)
    yield _gauge("model_capacity_seqs", "max_num_seqs of the routable workers that state it", _ROLE, seqs)
    yield _gauge("model_capacity_kv_blocks", "total_kv_blocks of the routable workers that state it", _ROLE, blocks)


def _of_cordons(snapshot: Snapshot) -> Gauge:
    began = {}
    for each in snapshot.excluded.values():
        times = [hold.since for hold in holds_of(each.mark).values() if hold.since and not hold.until]
        if times and not has_departed(each):
            began[each.name, *(duty_of(each) or (namespace_of(each.name), ""))[:2]] = min(times)
    oldest = dict(heapq.nsmallest(MOST_NAMED, began.items(), key=lambda each: each[1]))
    return _gauge("worker_cordon_timestamp_seconds", "When its oldest hold with no end began", _WORKER, oldest)


def _of_frontends(listed: list[Listed] | None) -> Iterator[Gauge]:
    yield Gauge("rollbook_frontends_known", "1 if the list of frontends could be read", int(listed is not None))
    if listed is not None:
        counts, lags = Counter[tuple[str]](), dict[tuple[str, ...], float]()
        for each, lag in listed:
            counts[each.kind,] += 1
            key = each.kind, each.host, each.name
            lags[key] = max(lag, lags.get(key, 0))
        yield _gauge("frontends", "Whatever has announced that it routes", ["kind"], _worst(counts))
        labels = "kind", "host", "name"
        yield _gauge(
            "frontend_lag_seconds", "The age of the oldest cordon that it has not applied", labels, _worst(lags)
        )


def _worst(values: Mapping[Any, float]) -> dict[Any, float]:
    return dict(heapq.nlargest(MOST_NAMED, values.items(), key=lambda each: each[1]))


def _gauge(name: str, meaning: str, labels: Sequence[str], values: Mapping[Any, float]) -> Gauge:
    gauge = Gauge(f"rollbook_{name}", meaning, labels=labels)
    # Prometheus refuses a scrape in which two series have the same labels.
    for key, value in sorted(
        {tuple(text[:_LONGEST_LABEL] for text in key): each for key, each in values.items()}.items()
    ):
        gauge.add_metric(key, value)
    return gauge


def _text(gauges: Iterable[Gauge]) -> bytes:
    registry: Any = SimpleNamespace(collect=lambda: gauges)
    return generate_latest(registry)
