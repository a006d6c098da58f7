"""Endpoints for the `file-discovery` plugin of llm-d's router."""

import re
from functools import partial
from typing import Any

from rollbook.discovery.errors import InvalidInput

from ..fleet.entries import Worker
from ..fleet.snapshot import Snapshot
from .http_workers import Location, by_name, http_workers
from .options import RenderOptions
from .routes import safe_id
from .snapshot_json import encode

_MOST_BYTES = 1 << 20
_ROLES = {"aggregated": "prefill-decode"}
# llm-d reads the file as YAML, which refuses some text that JSON allows. Its labels are those of Kubernetes.
_LABEL = re.compile(r"[\w./-]*", re.ASCII)


def llm_d_endpoints(snapshot: Snapshot, options: RenderOptions) -> str:
    """One bad entry would fail llm-d's start. It has no weights, and serves one model."""
    located = http_workers(by_name(snapshot), options.left_out, partial(_objection, options))
    usable = {worker.name: (worker, location) for worker, location in located}
    due = options.model.due(snapshot, (worker for worker, _ in usable.values()), options.left_out)
    document = encode({"endpoints": [_endpoint(*usable[name], options) for name in due]})
    if len(document) >= _MOST_BYTES:
        raise InvalidInput(f"{len(due):,} workers don't fit into the 1 MiB that llm-d reads; narrow the scope")
    return f"{document.decode()}\n"


def _objection(options: RenderOptions, location: Location) -> str:
    if location.scheme == "https":
        return "llm-d's file can't ask for HTTPS"
    is_ipv6 = ":" in str(options.ip_of(location))
    return "llm-d takes only IPv4 addresses" if is_ipv6 else options.objection_to_address(location)


def _endpoint(worker: Worker, location: Location, options: RenderOptions) -> dict[str, Any]:
    labels = {key: value for key, value in worker.labels.items() if _LABEL.fullmatch(key + value)}
    return {
        "name": f"w-{safe_id(worker.name).rpartition('-')[2]}",
        "address": options.ip_of(location),
        "port": str(location.port),
        "labels": labels | {"llm-d.ai/role": _ROLES.get(worker.role, worker.role)},
    }
