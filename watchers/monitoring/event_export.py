"""Events as OpenTelemetry logs. They go nowhere until the application sets a logger provider."""

from msgspec.structs import asdict

from .events import Event

try:
    from opentelemetry.logs import SeverityNumber, get_logger
except ImportError:  # Before 1.46.
    from opentelemetry._logs import SeverityNumber, get_logger  # type: ignore[assignment]

_logger = get_logger("rollbook")


def export_event(event: Event) -> None:
    fields = asdict(event)
    time, message, severity = fields.pop("time"), fields.pop("message"), "WARN" if event.is_trouble else "INFO"
    _logger.emit(
        timestamp=int(time * 1e9),
        event_name=f"rollbook.{event.kind}",
        severity_text=severity,
        severity_number=SeverityNumber[severity],
        body=message,
        attributes={f"rollbook.{name}": value for name, value in fields.items() if value not in ("", None)},
    )
