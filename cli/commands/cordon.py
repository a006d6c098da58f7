"""`cordon`."""

from rollbook import watchers

from ..acting import (
    DryRunOption,
    ReasonOption,
    ScopeOption,
    WorkerArgument,
    YesOption,
    confirmed,
    report,
    target_arguments,
)
from ..options import EtcdOption, JsonOption, WhereOption, connected
from ..runner import command


@command()
async def cordon(
    worker: WorkerArgument = None,
    reason: ReasonOption = "",
    scope: ScopeOption = None,
    where: WhereOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
) -> int:
    """Stop new requests to a worker, ours or Dynamo's, until it is uncordoned."""
    target = target_arguments(scope, where, dry_run)
    async with connected(etcd) as connection:
        outcomes = await confirmed(
            lambda force: watchers.cordon(connection, worker, reason=reason, force=force, **target), yes, dry_run
        )
    return report(outcomes, "cordoned", dry_run, json)
