"""`ls`."""

from rollbook.watchers.outputs.snapshot_json import snapshot_document

from ..options import EtcdOption, JsonOption, RelayOption, ScopeArgument, WhereOption, WideOption
from ..output import print_json
from ..runner import command
from ..tables import print_snapshot
from ..watching import watched


@command()
async def ls(
    scope: ScopeArgument = "",
    where: WhereOption = None,
    wide: WideOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> None:
    """List the routable workers, the groups, and whatever else is stored, with the reason.

    --wide adds weights and labels, and every taint and adapter.
    """
    async with watched(etcd, relay, scope, where) as fleet:
        snapshot = fleet.current
    if json:
        print_json(snapshot_document(snapshot))
    else:
        print_snapshot(snapshot, wide)
