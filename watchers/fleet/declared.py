"""Which workers a manifest speaks of. It may name a model, an alias or an adapter, as a request does."""

from collections.abc import Iterable, Iterator

from rollbook.discovery.format.keys import MANIFESTS, manifest_name

from .entries import ModelKey, Worker, names_of
from .snapshot import Snapshot


def by_model(snapshot: Snapshot, workers: Iterable[Worker]) -> dict[ModelKey, list[Worker]]:
    """By namespace and name. A worker stands under its model, and under each other name of its that is declared."""
    declared = {*snapshot.manifests, *(name for name in snapshot.excluded if name.startswith(MANIFESTS))}

    def names(worker: Worker) -> Iterator[str]:
        yield worker.model
        if declared and (worker.aliases or worker.adapters):
            namespace, others = worker.namespace, names_of(worker) - {worker.model}
            yield from (name for name in others if manifest_name(namespace, name) in declared)

    table: dict[ModelKey, list[Worker]] = {}
    for worker in workers:
        for name in names(worker):
            table.setdefault((worker.namespace, name), []).append(worker)
    return table
