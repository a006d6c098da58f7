"""Targets for Prometheus's HTTP service discovery."""

import re

from msgspec import Raw

from ..fleet.entries import Worker
from ..fleet.snapshot import Snapshot
from .http_workers import by_name, http_workers, locate
from .snapshot_json import Document
from .spliced import encoded_once


def prometheus_targets(snapshot: Snapshot) -> list[Raw]:
    return [_target(worker) for worker, _ in http_workers(by_name(snapshot), {})]


@encoded_once
def _target(worker: Worker) -> Document:
    location = locate(worker.url)
    assert location
    labels = {
        "__scheme__": location.scheme,
        "__metrics_path__": f"{location.path}/metrics",
        "rollbook_worker": worker.name,
        "rollbook_model": worker.model,
        "rollbook_role": worker.role,
        "__meta_rollbook_endpoint": worker.endpoint,
        "__meta_rollbook_taints": f",{','.join(sorted(worker.taints))},",
    }
    own = {f"__meta_rollbook_label_{re.sub('[^A-Za-z0-9]', '_', key)}": value for key, value in worker.labels.items()}
    return {"targets": [location.authority], "labels": labels | own}
