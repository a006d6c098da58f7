"""`models`."""

from collections.abc import Iterator
from typing import Annotated

from typer import Option

from rollbook.discovery import InvalidInput, Unreachable
from rollbook.discovery._support.prose import first_few
from rollbook.discovery._support.secrets import secret_from_env
from rollbook.discovery.format.keys import parse_scope
from rollbook.watchers import Selector, connect_relay
from rollbook.watchers.control.actions import clear_last_words
from rollbook.watchers.fleet.model_reports import ModelReport, model_reports, unplaced_crashes
from rollbook.watchers.monitoring.remote import prune_models, read_models

from ..options import EtcdOption, JsonOption, RelayOption, ScopeArgument, WhereOption, WideOption, connected, is_relayed
from ..output import age, print_json, print_table, say, warn
from ..runner import CANNOT_KNOW, FAILED, command
from ..tables import capacity, standing
from ..watching import watched


@command()
async def models(
    scope: ScopeArgument = "",
    where: WhereOption = None,
    check: Annotated[
        bool, Option("--check", help="Exit with 1 if a model is down or below its minimum, or if there is none.")
    ] = False,
    prune: Annotated[bool, Option("--prune", help="Forget the models that have no worker and no manifest.")] = False,
    wide: WideOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> int:
    """Show whether each model can serve, and if not, why and since when. Those in trouble come first.

    A model whose last worker crashed is listed for an hour. With --relay, any that the server has seen is listed
    for a day, and --prune needs ROLLBOOK_CONTROL_TOKEN. On a stale view, --check exits with 5.
    """
    selector = Selector.parse(where or ())
    if prune:
        if check or selector != Selector(model=selector.model) or len(parse_scope(scope)) > 1 or (etcd and relay):
            raise InvalidInput("--prune takes only a namespace, --where model=NAME, and --etcd or --relay")
        await _prune(scope, selector.model or "", json, etcd, relay)
        return 0
    async with watched(etcd, relay, scope, where) as fleet:
        snapshot = fleet.current
    found = None
    if is_relayed(etcd, relay):
        try:
            async with connect_relay(relay) as source:
                found = await read_models(source, scope, selector)
        except Unreachable:
            if snapshot.status == "live":  # Else it may be from the disk cache.
                raise
    found = model_reports(snapshot) if found is None else found
    if json:
        print_json({"revision": snapshot.revision, "status": snapshot.status, "models": found})
    else:
        if found:
            rows = map(_model_row, sorted(found, key=lambda each: (each.is_well, each.ready)))
            print_table(("MODEL", "NAMESPACE", "STATE", "FOR", "WORKERS", "CAPACITY", "NOTES"), rows, wide)
            say()
        if crashes := [(c.url or c.worker, age(c.since), c.reason) for c in unplaced_crashes(snapshot, found)]:
            print_table(("TOLD NO MODEL", "FOR", "REASON"), crashes, wide)
            say()
        say(f"{sum(model.ready for model in found)} of {len(found)} ready; {standing(snapshot)}")
    return _verdict(found, snapshot.status == "live") if check else 0


def _verdict(found: list[ModelReport], is_live: bool) -> int:
    if not is_live:
        return CANNOT_KNOW
    if unwell := [each.name for each in found if not each.is_well]:
        warn(f"down or below the minimum: {first_few(unwell)}")
    elif not found:
        warn("there is no model")
    return FAILED if unwell or not found else 0


async def _prune(scope: str, model: str, json: bool, etcd: str | None, relay: str | None) -> None:
    if is_relayed(etcd, relay):
        async with connect_relay(relay, token=secret_from_env("ROLLBOOK_CONTROL_TOKEN")) as source:
            pruned = await prune_models(source, scope, model)
    else:
        async with connected(etcd) as connection:
            pruned = await clear_last_words(connection, scope, model)
        warn("only last words were removed; for what `rollbook serve` remembers, give --relay")
    if json:
        print_json({"pruned": [{"namespace": namespace, "name": name} for namespace, name in pruned]})
    else:
        print_table((), ((name, namespace, "pruned") for namespace, name in pruned))
        say(f"{len(pruned)} pruned")


def _model_row(model: ModelReport) -> tuple[str, ...]:
    roles = ", ".join(f"{count} {role}" for role, count in model.roles.items())
    state, notes = "ready" if model.ready else "not ready", "; ".join(_notes(model))
    return model.name, model.namespace, state, age(model.since), roles, capacity(model.capacity), notes


def _notes(model: ModelReport) -> Iterator[str]:
    yield from (*model.lacks, *model.below_minimum)
    for cause in model.causes:
        yield f"{cause.url or cause.worker} ({cause.state}): {cause.reason}"
    if model.differing:
        yield f"cards differ in {', '.join(model.differing)}"
