"""Exporting spans, metrics and logs by the standard `OTEL_*` variables. With none set, nothing is even imported."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .output import warn

# The most that a dead collector can add to a command.
_FLUSH_SECONDS = 0.5
_PACKAGES = {"grpc": "grpc", "http/protobuf": "http"}


@contextmanager
def exporting() -> Iterator[None]:
    shutdowns = []
    if exporter := _exporter("TRACES", "trace_exporter", "OTLPSpanExporter"):
        shutdowns.append(_export_spans(exporter))
    if exporter := _exporter("METRICS", "metric_exporter", "OTLPMetricExporter"):
        shutdowns.append(_export_metrics(exporter))
    if exporter := _exporter("LOGS", f"{_logs_mark()}log_exporter", "OTLPLogExporter"):
        shutdowns.append(_export_logs(exporter))
    try:
        yield
    finally:
        threads = [threading.Thread(target=shutdown, daemon=True) for shutdown in shutdowns]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _FLUSH_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def _exporter(signal: str, module: str, name: str) -> Any:
    def setting(suffix: str) -> str:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{suffix}") or os.environ.get(
            f"OTEL_EXPORTER_OTLP_{suffix}", ""
        )

    kind = os.environ.get(f"OTEL_{signal}_EXPORTER") or ("otlp" if setting("ENDPOINT") else "none")
    protocol = setting("PROTOCOL") or "grpc"
    if kind == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if kind != "otlp" or protocol not in _PACKAGES:
        warn(f"{signal.lower()} are not exported: rollbook has otlp, over grpc or http/protobuf")
        return None
    return getattr(import_module(f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}.{module}"), name)()


def _resource() -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    return Resource.create({"service.name": "rollbook"}).merge(OTELResourceDetector().detect())


def _export_spans(exporter: Any) -> Callable[[], object]:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return provider.shutdown


def _export_metrics(exporter: Any) -> Callable[[], object]:
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    provider = MeterProvider([PeriodicExportingMetricReader(exporter)], _resource(), shutdown_on_exit=False)
    metrics.set_meter_provider(provider)
    return provider.shutdown


def _export_logs(exporter: Any) -> Callable[[], object]:
    api, sdk, export = (
        import_module(name.format(_logs_mark()))
        for name in ("opentelemetry.{}logs", "opentelemetry.sdk.{}logs", "opentelemetry.sdk.{}logs.export")
    )
    provider = sdk.LoggerProvider(resource=_resource(), shutdown_on_exit=False)
    provider.add_log_record_processor(export.BatchLogRecordProcessor(exporter))
    api.set_logger_provider(provider)
    return provider.shutdown  # type: ignore[no-any-return]


def _logs_mark() -> str:
    """Before OpenTelemetry 1.46, the names of the modules for logs start with an underscore."""
    return "" if find_spec("opentelemetry.logs") else "_"
