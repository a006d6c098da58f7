"""The feeds by name, for `serve` and `watch --output`."""

from collections.abc import Callable

from ..fleet.snapshot import Snapshot
from .prometheus import prometheus_targets
from .snapshot_json import snapshot_document
from .traefik import traefik_config

FEEDS: dict[str, Callable[[Snapshot], object]] = {
    "snapshot": snapshot_document,
    "prometheus": prometheus_targets,
    "traefik": traefik_config,
}
ROUTING_FEEDS = "snapshot", "traefik"
"""Whoever polls one of these counts as a frontend."""
