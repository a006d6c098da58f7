"""`wait`."""

import logging
import sys
import time
from functools import partial
from typing import Annotated

from typer import Option

from rollbook.discovery import RollbookError
from rollbook.watchers import Selector, Snapshot, routing
from rollbook.watchers.fleet.index import matching
from rollbook.watchers.outputs.snapshot_json import snapshot_document

from ..options import EtcdOption, JsonOption, RelayOption, ScopeArgument, WhereOption
from ..output import print_json, say, warn
from ..runner import command
from ..tables import standing
from ..watching import watched


@command(log=logging.WARNING)
async def wait(
    scope: ScopeArgument = "",
    minimum: Annotated[int, Option("--min", min=0, metavar="N", help="How many routable workers.")] = 1,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Count this model's workers, and wait until it is ready.")
    ] = None,
    timeout: Annotated[float, Option(min=0.001, metavar="SECONDS", help="Give up after this long.")] = 600,
    where: WhereOption = None,
    json: JsonOption = False,
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> None:
    """Wait until enough workers are routable. Exits with 1 if the time runs out."""
    deadline = time.monotonic() + timeout
    lacking = partial(_lacks, minimum=minimum, model=model, where=where)
    async with watched(etcd, relay, scope, where, timeout) as fleet:
        if sys.stderr.isatty() and (lacks := lacking(fleet.current)):
            warn(f"waiting: {lacks}")
        try:
            snapshot = await fleet.wait_for(lambda now: not lacking(now), deadline - time.monotonic())
        except TimeoutError:
            raise RollbookError(f"after {timeout:g} s, {lacking(fleet.current)}") from None
    if json:
        print_json(snapshot_document(snapshot))
    else:
        say(f"{len(snapshot.workers)} routable; {standing(snapshot)}")


def _lacks(snapshot: Snapshot, minimum: int, model: str | None, where: list[str] | None) -> str:
    if snapshot.status != "live":
        return f"the view is stale: {snapshot.error}"
    workers = matching(snapshot, Selector(model=model)) if model else snapshot.workers
    if len(workers) < minimum:
        which = (f" of {model}" if model else "") + (f" with {' '.join(where)}" if where else "")
        return f"{len(workers)} of {minimum} workers{which} are routable"
    if model:
        # The name may be an alias or an adapter, which is as ready as the model behind it.
        behind = {(worker.namespace, worker.model) for worker in workers.values()}
        found = [each for each in routing.models(snapshot) if (each.namespace, each.name) in behind]
        if not any(each.ready for each in found):
            return f"{model} is not ready: {'; '.join(found[0].lacks) if found else 'no worker is routable'}"
    return ""
