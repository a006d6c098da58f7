"""Endpoints for the `file-discovery` plugin of llm-d's router."""

import re
from typing import Any

from rollbook.discovery.errors import InvalidInput

from ..fleet.entries import Worker
from ..fleet.snapshot import Snapshot
from .http_workers import Location, http_workers
from .options import Options
from .routes import safe_id
from .snapshot_json import encode

_MOST_BYTES = 1 << 20
_ROLES = {"aggregated": "prefill-decode"}
# llm-d reads the file as YAML, which refuses some text that JSON allows. Its labels are those of Kubernetes.
_LABEL = re.compile(r"[\w./-]*", re.ASCII)


def llm_d_endpoints(snapshot: Snapshot, options: Options) -> str:
    """One bad entry would fail llm-d's start. It has no weights, and serves one model."""
    usable: dict[str, tuple[Worker, Location]] = {}
    for worker, location in http_workers(snapshot, options.left_out):
        if reason := options.objection_to_address(location) or _objection(location, options):
            options.left_out[worker.name] = reason
        else:
            usable[worker.name] = worker, location
    due = options.model.due(snapshot, (worker for worker, _ in usable.values()), options.left_out)
    document = encode({"endpoints": [_endpoint(*usable[name], options) for name in due]})
    if len(document) >= _MOST_BYTES:
        raise InvalidInput(f"{len(due):,} workers don't fit into the 1 MiB that llm-d reads; narrow the scope")
    return f"{document.decode()}\n"


def _objection(location: Location, options: Options) -> str:
    if location.scheme == "https":
        return "llm-d's file can't ask for HTTPS"
    return "llm-d takes only IPv4 addresses" if ":" in str(options.ip_of(location)) else ""


def _endpoint(worker: Worker, location: Location, options: Options) -> dict[str, Any]:
    labels = {key: value for key, value in worker.labels.items() if _LABEL.fullmatch(key + value)}
    return {
        "name": f"w-{safe_id(worker.name).rpartition('-')[2]}",
        "address": options.ip_of(location),
        "port": str(location.port),
        "labels": labels | {"llm-d.ai/role": _ROLES.get(worker.role, worker.role)},
    }
