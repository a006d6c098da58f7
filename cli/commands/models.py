"""`models`."""

from rollbook.watchers import routing

from ..options import EtcdOption, JsonOption, RelayOption, ScopeArgument, WhereOption, watched
from ..output import print_json, print_table, say
from ..runner import command
from ..tables import capacity, standing


@command()
async def models(
    scope: ScopeArgument = "",
    where: WhereOption = None,
    json: JsonOption = False,
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> None:
    """Show whether each model can serve, what it lacks, and on which card fields its workers differ."""
    async with watched(etcd, relay, scope, where) as fleet:
        snapshot = fleet.current
    found = routing.models(snapshot)
    if json:
        print_json({"revision": snapshot.revision, "status": snapshot.status, "models": found})
        return
    if found:
        print_table(("MODEL", "NAMESPACE", "STATE", "WORKERS", "CAPACITY", "NOTES"), map(_model_row, found))
        say()
    say(f"{sum(model.ready for model in found)} of {len(found)} ready; {standing(snapshot)}")


def _model_row(model: routing.Model) -> tuple[str, ...]:
    roles = ", ".join(f"{count} {role}" for role, count in model.roles.items())
    notes = [
        *model.lacks,
        *model.below_minimum,
        *([f"cards differ in {', '.join(model.differing)}"] if model.differing else []),
    ]
    return (
        model.name,
        model.namespace,
        "ready" if model.ready else "not ready",
        roles,
        capacity(model.capacity),
        "; ".join(notes),
    )
