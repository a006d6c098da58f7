"""What a router should have, by one snapshot."""

from collections.abc import Iterator
from typing import NamedTuple

from ...fleet.entries import Worker, as_worker, names_of, own_and_group_names
from ...fleet.snapshot import Snapshot
from ...outputs.http_workers import by_name, http_workers
from ...outputs.options import RenderOptions
from .api import Addition


class Wanted(NamedTuple):
    workers: dict[str, Addition]
    """By URL, as are the next two."""
    names: dict[str, set[str]]
    """Of every worker, routable or not, and of its group."""
    models: dict[str, set[str]]
    """What each worker with a card can be asked for."""
    left_out: dict[str, str]
    caveats: list[str]
    """How the workers differ, where neither router can tell them apart."""


def wanted_by(snapshot: Snapshot, options: RenderOptions) -> Wanted:
    """Raises if it can't tell which model the router is for."""
    callable = [worker for worker, _ in http_workers(by_name(snapshot), options.left_out)]
    options.left_out.update((each.name, "the router has no encode role") for each in callable if each.role == "encode")
    due = options.model.due(snapshot, (each for each in callable if each.role != "encode"), options.left_out)
    workers = [snapshot.workers[name] for name in due]
    names, models = dict[str, set[str]](), dict[str, set[str]]()
    for verdict in snapshot.verdicts():
        url = verdict.url.rstrip("/")
        names.setdefault(url, set()).update(own_and_group_names(verdict))
        if worker := as_worker(verdict):
            models.setdefault(url, set()).update(names_of(worker))
    additions = (_addition(each, options.model.name or each.model) for each in workers)
    return Wanted({each.url: each for each in additions}, names, models, options.left_out, list(_caveats(workers, due)))


def _caveats(workers: list[Worker], due: dict[str, float]) -> Iterator[str]:
    roles = len({each.role for each in workers})
    if len({(each.role, round(due[each.name], 9)) for each in workers}) > roles:
        yield "this router can't follow weights or splits, and treats all its workers alike"
    if len({(each.role, frozenset(names_of(each))) for each in workers}) > roles:
        yield "only some workers have an alias or an adapter, and the router may send its requests to the others"


def _addition(worker: Worker, model: str) -> Addition:
    bootstrap = worker.runtime_config.disaggregated_endpoint if worker.role == "prefill" else None
    role = "regular" if worker.role == "aggregated" else worker.role
    return Addition(worker.url.rstrip("/"), model, role, bootstrap.bootstrap_port if bootstrap else None)
