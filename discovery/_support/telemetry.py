"""The library's logger, tracer and meter. They do nothing until the application configures them."""

import logging

from opentelemetry import metrics, trace

log = logging.getLogger("rollbook")
tracer = trace.get_tracer("rollbook")
meter = metrics.get_meter("rollbook")
