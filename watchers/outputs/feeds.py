"""A snapshot in the forms that proxies and monitors read. Only routable HTTP workers are listed."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from rollbook.discovery.format.cards import slugify

from ..fleet.entries import Worker
from ..fleet.snapshot import Snapshot
from .snapshot_json import snapshot_document


def _http_workers(snapshot: Snapshot) -> Iterator[tuple[Worker, str, str, str]]:
    """With each one's scheme, host and path. One bad URL would make a proxy refuse the whole feed."""
    for name in sorted(snapshot.workers):
        worker = snapshot.workers[name]
        if parts := re.fullmatch(
            r"(https?)://((?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d{1,5})?)(/[\w./~-]*)?", worker.url, re.ASCII
        ):
            yield worker, parts[1], parts[2], (parts[3] or "").rstrip("/")


def prometheus_targets(snapshot: Snapshot) -> list[dict[str, Any]]:
    return [
        {
            "targets": [host],
            "labels": {
                "__scheme__": scheme,
                "__metrics_path__": f"{path}/metrics",
                "rollbook_worker": worker.name,
                "rollbook_model": worker.model,
                "rollbook_role": worker.role,
                "__meta_rollbook_endpoint": worker.endpoint,
                "__meta_rollbook_taints": f",{','.join(sorted(worker.taints))},",
                **{
                    f"__meta_rollbook_label_{re.sub('[^A-Za-z0-9]', '_', key)}": value
                    for key, value in worker.labels.items()
                },
            },
        }
        for worker, scheme, host, path in _http_workers(snapshot)
    ]


def traefik_config(snapshot: Snapshot) -> dict[str, Any]:
    """A route for each model, alias and adapter. Prefill and encode workers can't answer by themselves."""
    servers: dict[str, list[dict[str, Any]]] = {}
    for worker, _, _, path in _http_workers(snapshot):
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


FEEDS: dict[str, Callable[[Snapshot], object]] = {
    "snapshot": snapshot_document,
    "prometheus": prometheus_targets,
    "traefik": traefik_config,
}
