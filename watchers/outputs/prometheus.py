"""Targets for Prometheus's HTTP service discovery."""

import re
from typing import Any

from ..fleet.snapshot import Snapshot
from .http_workers import by_name, http_workers


def prometheus_targets(snapshot: Snapshot) -> list[dict[str, Any]]:
    return [
        {
            "targets": [location.authority],
            "labels": {
                "__scheme__": location.scheme,
                "__metrics_path__": f"{location.path}/metrics",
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
        for worker, location in http_workers(by_name(snapshot), {})
    ]
