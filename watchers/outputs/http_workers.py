"""The routable workers that a proxy or a monitor can call."""

import re
from collections.abc import Iterator

from ..fleet.entries import Worker
from ..fleet.snapshot import Snapshot


def http_workers(snapshot: Snapshot) -> Iterator[tuple[Worker, str, str, str]]:
    """With each one's scheme, host and path. One bad URL would make a proxy refuse the whole feed."""
    for name in sorted(snapshot.workers):
        worker = snapshot.workers[name]
        if parts := re.fullmatch(
            r"(https?)://((?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d{1,5})?)(/[\w./~-]*)?", worker.url, re.ASCII
        ):
            yield worker, parts[1], parts[2], (parts[3] or "").rstrip("/")
