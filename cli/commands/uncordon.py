"""`uncordon`."""

from typing import Annotated

from typer import Option

from rollbook import watchers

from ..acting import DryRunOption, ScopeOption, WorkerArgument, located, report, target_arguments
from ..options import EtcdOption, JsonOption, WhereOption, connected
from ..runner import command


@command()
async def uncordon(
    worker: WorkerArgument = None,
    hold: Annotated[str | None, Option(metavar="NAME", help="Lift only the hold of this name.")] = None,
    scope: ScopeOption = None,
    where: WhereOption = None,
    dry_run: DryRunOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
) -> int:
    """Lift holds. A worker takes requests again when it has none left.

    For one named worker it lifts all of them, unless --hold names one. With --scope or --where it lifts only what a
    cordon with --scope or --where placed, and lists the holds that it kept.
    """
    target = target_arguments(scope, where, dry_run)
    async with connected(etcd) as connection:
        worker = await located(connection, worker)
        return report(await watchers.uncordon(connection, worker, hold=hold, **target), "uncordoned", dry_run, json)
