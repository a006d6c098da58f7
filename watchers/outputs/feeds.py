"""The feeds by name, for `serve` and `watch --output`."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import NamedTuple

from rollbook.discovery.errors import InvalidInput

from ..fleet.selector import Selector
from ..fleet.snapshot import Snapshot
from .haproxy import haproxy_config
from .llm_d import llm_d_endpoints
from .nginx import nginx_config
from .options import STAMP, RenderOptions, refuse_preferences
from .prometheus import prometheus_targets
from .routes import ANSWERING_ROLES
from .snapshot_json import encode
from .spliced import spliced_document
from .traefik import traefik_config


class Rendering(NamedTuple):
    content: bytes
    stamp: str
    """The hash that the content holds of itself. Empty if it holds none."""


class Format(NamedTuple):
    """One way to write a snapshot down."""

    make: Callable[[Snapshot, RenderOptions], object]
    """Gives text, or a document to write as JSON."""
    is_routed_by: bool = True
    """Whoever reads it counts as a frontend."""
    has_routes: bool = False
    needs_addresses: bool = False
    listens: bool = False
    """It opens a listener, which tells the stamp."""

    def view_for(self, where: Selector) -> Selector:
        """The selector to watch with. Raises for a condition that would be ignored."""
        refuse_preferences(where)
        if not self.has_routes:
            return where
        if where.role not in (None, *ANSWERING_ROLES):
            raise InvalidInput(f"role={where.role} gives no route: only {' and '.join(ANSWERING_ROLES)} workers answer")
        return dataclasses.replace(where, role=None)

    def render(self, snapshot: Snapshot, options: RenderOptions) -> Rendering:
        made = self.make(snapshot, options)
        if not isinstance(made, str):
            return Rendering(encode(made) + b"\n", "")
        content = made.encode()
        stamp = hashlib.sha256(content).hexdigest()[:20] if STAMP in made else ""
        return Rendering(content.replace(STAMP.encode(), stamp.encode()), stamp)


HTTP_FEEDS = {
    "snapshot": Format(lambda snapshot, _: spliced_document(snapshot)),
    "prometheus": Format(lambda snapshot, _: prometheus_targets(snapshot), is_routed_by=False),
    "traefik": Format(traefik_config, has_routes=True),
}
FEEDS = HTTP_FEEDS | {
    "nginx": Format(nginx_config, has_routes=True, needs_addresses=True, listens=True),
    "haproxy": Format(haproxy_config, has_routes=True, needs_addresses=True, listens=True),
    "llm-d": Format(llm_d_endpoints, needs_addresses=True),
}
