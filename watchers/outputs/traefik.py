"""Routes for Traefik's HTTP provider."""

import hashlib
import re
from typing import Any

from rollbook.discovery.format.cards import slugify

from ..fleet.entries import Worker
from ..fleet.shares import shares
from ..fleet.snapshot import Snapshot
from .http_workers import http_workers

# llama-server closes a connection after each stream without saying so, and engines close idle ones after 5 s.
# Traefik fails a POST that it sends on one just then, so it must keep none.
_TRANSPORT = "rollbook"
_TRANSPORTS = {_TRANSPORT: {"maxIdleConnsPerHost": -1}}
_HEAVIEST = 1_000_000


def traefik_config(snapshot: Snapshot) -> dict[str, Any]:
    """A route for each model, alias and adapter. Prefill and encode workers can't answer by themselves."""
    servers: dict[str, list[tuple[Worker, dict[str, Any]]]] = {}
    for worker, _, _, path in http_workers(snapshot):
        if worker.role in ("aggregated", "decode"):
            for model in {worker.model, *worker.aliases, *worker.adapters} - {""}:
                server = {"url": worker.url} | ({"preservePath": True} if path else {})
                servers.setdefault(model, []).append((worker, server))
    config: dict[str, Any] = {"routers": {}, "middlewares": {}, "services": {}, "serversTransports": _TRANSPORTS}
    for model in sorted(servers):
        name = f"{slugify(model)[:40]}-{hashlib.blake2b(model.encode(), digest_size=6).hexdigest()}"
        prefix = route_prefix(model)
        # Only `/v1/`, so that an engine's own controls, such as `/sleep`, stay private.
        rule, guard = f"PathPrefix(`{prefix}/v1/`)", f"{name}-guard"
        config["routers"][name] = {"rule": rule, "service": guard, "middlewares": [name]}
        config["middlewares"][name] = {"stripPrefix": {"prefixes": [prefix]}}
        weighted = _weighted(snapshot, servers[model])
        config["services"][name] = {"loadBalancer": {"servers": weighted, "serversTransport": _TRANSPORT}}
        config["services"][guard] = _stream_guard(name)
    return {"http": config} if servers else {}


def _weighted(snapshot: Snapshot, servers: list[tuple[Worker, dict[str, Any]]]) -> list[dict[str, Any]]:
    """The servers that are due any traffic, with their shares as whole numbers if those differ."""
    due = shares(snapshot, (worker for worker, _ in servers))
    scale = _HEAVIEST / max(due.values())
    listed = [(server, max(1, round(due[worker.name] * scale))) for worker, server in servers if due[worker.name]]
    are_equal = all(weight == _HEAVIEST for _, weight in listed)
    return [server if are_equal else server | {"weight": weight} for server, weight in listed]


def _stream_guard(service: str) -> dict[str, Any]:
    """A service that passes each request on, and keeps Traefik from cutting an answer that starts at once.

    Go closes a request's body when the answer starts. If the proxy has yet to make its last, empty read of that body,
    the read fails, and it hangs up on the engine. A mirror wraps a body that is too large for it in a reader that
    remembers the end. With this limit, nothing is buffered and nothing is copied anywhere.
    """
    return {"mirroring": {"service": service, "maxBodySize": 0, "mirrors": [{"name": "noop@internal", "percent": 100}]}}


def route_prefix(model: str) -> str:
    """A plain name stands as it is. In any other, each unusual byte is `~` and two hex digits."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", model, re.ASCII):
        model = re.sub(rb"[^\w-]", lambda byte: b"~%02x" % byte[0][0], model.encode()).decode()
    return f"/models/{model}"
