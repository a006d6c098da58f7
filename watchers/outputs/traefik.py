"""Routes for Traefik's HTTP provider."""

import hashlib
import re
from typing import Any

from rollbook.discovery.format.cards import slugify

from ..fleet.snapshot import Snapshot
from .http_workers import http_workers


def traefik_config(snapshot: Snapshot) -> dict[str, Any]:
    """A route for each model, alias and adapter. Prefill and encode workers can't answer by themselves."""
    servers: dict[str, list[dict[str, Any]]] = {}
    for worker, _, _, path in http_workers(snapshot):
        if worker.role in ("aggregated", "decode"):
            for model in {worker.model, *worker.aliases, *worker.adapters} - {""}:
                servers.setdefault(model, []).append({"url": worker.url} | ({"preservePath": True} if path else {}))
    config: dict[str, Any] = {"routers": {}, "middlewares": {}, "services": {}}
    for model in sorted(servers):
        name = f"{slugify(model)[:40]}-{hashlib.blake2b(model.encode(), digest_size=6).hexdigest()}"
        prefix = route_prefix(model)
        # Only `/v1/`, so that an engine's own controls, such as `/sleep`, stay private.
        config["routers"][name] = {"rule": f"PathPrefix(`{prefix}/v1/`)", "service": name, "middlewares": [name]}
        config["middlewares"][name] = {"stripPrefix": {"prefixes": [prefix]}}
        config["services"][name] = {"loadBalancer": {"servers": servers[model]}}
    return {"http": config} if servers else {}


def route_prefix(model: str) -> str:
    """A plain name stands as it is. In any other, each unusual byte is `~` and two hex digits."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", model, re.ASCII):
        model = re.sub(rb"[^\w-]", lambda byte: b"~%02x" % byte[0][0], model.encode()).decode()
    return f"/models/{model}"
