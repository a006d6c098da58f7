"""`cordon`."""

from rollbook import watchers

from ..acting import (
    DryRunOption,
    ForOption,
    HoldOption,
    ReasonOption,
    ScopeOption,
    WorkerArgument,
    YesOption,
    confirmed,
    located,
    report,
    seconds_of,
    target_arguments,
)
from ..options import EtcdOption, JsonOption, WhereOption, connected
from ..runner import command


@command()
async def cordon(
    worker: WorkerArgument = None,
    reason: ReasonOption = "",
    hold: HoldOption = None,
    duration: ForOption = None,
    scope: ScopeOption = None,
    where: WhereOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
) -> int:
    """Stop new requests to a worker, ours or Dynamo's, until its last hold is lifted."""
    target = target_arguments(scope, where, dry_run)
    target |= {"hold": hold, "duration": seconds_of("--for", duration)}
    async with connected(etcd) as connection:
        worker = await located(connection, worker)
        outcomes = await confirmed(
            lambda force: watchers.cordon(connection, worker, reason=reason, force=force, **target), yes, dry_run
        )
    return report(outcomes, "cordoned", dry_run, json)
