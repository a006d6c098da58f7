"""Routes for Traefik's HTTP provider."""

from typing import Any

from ..fleet.snapshot import Snapshot
from .options import RenderOptions
from .routes import Route, routes

# llama-server closes a connection after each stream without saying so, and engines close idle ones after 5 s.
# Traefik fails a POST that it sends on one just then, so it must keep none.
_TRANSPORT = "rollbook"
_TRANSPORTS = {_TRANSPORT: {"maxIdleConnsPerHost": -1}}


def traefik_config(snapshot: Snapshot, options: RenderOptions) -> dict[str, Any]:
    """Traefik answers 503 for a service with no servers."""
    config: dict[str, Any] = {"routers": {}, "middlewares": {}, "services": {}, "serversTransports": _TRANSPORTS}
    for route in routes(snapshot, options):
        # Only `/v1/`, so that an engine's own controls, such as `/sleep`, stay private.
        name, rule, guard = route.id, f"PathPrefix(`{route.prefix}/v1/`)", f"{route.id}-guard"
        config["routers"][name] = {"rule": rule, "service": guard, "middlewares": [name]}
        config["middlewares"][name] = {"stripPrefix": {"prefixes": [route.prefix]}}
        config["services"][name] = {"loadBalancer": {"servers": _servers(route), "serversTransport": _TRANSPORT}}
        config["services"][guard] = _stream_guard(name)
    return {"http": config} if config["routers"] else {}


def _servers(route: Route) -> list[dict[str, Any]]:
    servers, weights = list[dict[str, Any]](), route.weights()
    are_equal = max(weights, default=1) == 1
    for each, weight in zip(route.servers, weights, strict=True):
        server: dict[str, Any] = {"url": each.worker.url}
        servers.append(server)
        if each.location.path:
            server["preservePath"] = True
        if not are_equal:
            server["weight"] = weight
    return servers


def _stream_guard(service: str) -> dict[str, Any]:
    """A service that passes each request on, and keeps Traefik from cutting an answer that starts at once.

    Go closes a request's body when the answer starts. If the proxy has yet to make its last, empty read of that body,
    the read fails, and it hangs up on the engine. A mirror wraps a body that is too large for it in a reader that
    remembers the end. With this limit, nothing is buffered and nothing is copied anywhere.
    """
    return {"mirroring": {"service": service, "maxBodySize": 0, "mirrors": [{"name": "noop@internal", "percent": 100}]}}
