"""`weight`."""

from typing import Annotated

from typer import Argument

from rollbook import watchers
from rollbook.discovery import InvalidInput

from ..acting import DryRunOption, ScopeOption, located, report, target_arguments
from ..options import WORKER_HELP, EtcdOption, JsonOption, WhereOption, connected
from ..runner import command


@command()
async def weight(
    words: Annotated[
        list[str], Argument(metavar="[WORKER] N", help=f"{WORKER_HELP} Leave it out with --scope or --where.")
    ],
    scope: ScopeOption = None,
    where: WhereOption = None,
    dry_run: DryRunOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
) -> int:
    """Override the weight that workers registered with. A worker of weight 3 gets three times the traffic of one of 1.

    N is a number from 0.001 to 1000, or `reset` for the worker's own.
    """
    *named, text = words
    if len(named) != (scope is None and not where):
        raise InvalidInput("give one worker and a weight, or else a weight with --scope or --where")
    try:
        value = None if text == "reset" else float(text)
    except ValueError:
        raise InvalidInput(f"the weight is {text!r}; it must be a number, or reset") from None
    target = target_arguments(scope, where, dry_run)
    async with connected(etcd) as connection:
        worker = await located(connection, named[0] if named else None)
        results = await watchers.set_weight(connection, worker, weight=value, **target)
    return report(results, "changed", dry_run, json)
