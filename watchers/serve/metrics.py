"""The server's `/metrics`."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from ..monitoring.gauges import count_states
from .admission import Admission
from .hub import Hub


class _Metrics(Collector):
    def __init__(self, hub: Hub, admission: Admission) -> None:
        self._hub, self._admission = hub, admission

    def collect(self) -> Iterator[Gauge]:
        view = mirror.view if (mirror := self._hub.synced.value) else None
        yield Gauge("rollbook_subscribers", "Streams and requests being served", self._admission.subscribers)
        yield Gauge("rollbook_synced", "1 once etcd has been listed", int(view is not None))
        yield Gauge(
            "rollbook_live", "1 while etcd confirms the view", int(bool(view and view.current.status == "live"))
        )
        if view:  # Before the first list, zero workers would be a lie.
            yield Gauge("rollbook_revision", "The view's etcd revision", view.current.revision)
            yield Gauge(
                "rollbook_staleness_seconds",
                "Time since etcd confirmed the view",
                view.upstream.unconfirmed_for,
            )
            workers = Gauge("rollbook_workers", "Workers and bad records by state", labels=["state"])
            for state, count in sorted(count_states(view.current).items()):
                workers.add_metric([state], count)
            yield workers


def metrics_text(hub: Hub, admission: Admission) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Metrics(hub, admission))
    return generate_latest(registry)
