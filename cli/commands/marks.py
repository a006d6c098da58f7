"""`marks`."""

from typing import Annotated

import typer
from typer import Option

from rollbook import watchers
from rollbook.discovery.format.holds import is_blank
from rollbook.watchers.control.excerpt import Excerpt
from rollbook.watchers.fleet.entries import state_of
from rollbook.watchers.outputs.snapshot_json import entry_document

from ..acting import DryRunOption, ScopeOption, WorkerArgument, located, report, seconds_of, target_arguments
from ..options import EtcdOption, JsonOption, RelayOption, ScopeArgument, WhereOption, connected
from ..output import listed, print_json, print_table, say
from ..runner import command
from ..tables import hold_lines
from ..watching import read_part

marks = typer.Typer(no_args_is_help=True, help="Cordons and operators' taints, which outlive a worker's lease.")


@marks.command("ls")
@command()
async def list_marks(
    scope: ScopeArgument = "", json: JsonOption = False, etcd: EtcdOption = None, relay: RelayOption = None
) -> None:
    """List the marks, also those of workers that have gone."""
    snapshot = await read_part(etcd, relay, scope, Excerpt.add_marked_or_leaving)
    marked = sorted((each for each in snapshot.verdicts() if not is_blank(each.mark)), key=lambda each: each.name)
    if json:
        print_json({"marks": [entry_document(each) for each in marked]})
    elif marked:
        print_table(
            ("WORKER", "STATE", "TAINTS", "WEIGHT", "HOLDS"),
            (
                (
                    each.name,
                    state_of(each),
                    listed(each.mark.taints),
                    f"{each.mark.weight:g}" if each.mark.weight else "",
                    "; ".join(hold_lines(each.mark)),
                )
                for each in marked
                if each.mark
            ),
        )
    else:
        say("no marks")


@marks.command("clear")
@command()
async def clear_marks(
    worker: WorkerArgument = None,
    scope: ScopeOption = None,
    where: WhereOption = None,
    dry_run: DryRunOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
) -> int:
    """Lift every hold, and the operator's taints and weight."""
    target = target_arguments(scope, where, dry_run)
    async with connected(etcd) as connection:
        worker = await located(connection, worker)
        return report(await watchers.clear_marks(connection, worker, **target), "cleared", dry_run, json)


@marks.command("prune")
@command()
async def prune_marks(
    scope: ScopeArgument = "",
    older_than: Annotated[str, Option(metavar="TIME", help="How long a worker must have been gone.")] = "24h",
    dry_run: DryRunOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
) -> int:
    """Clear the marks of workers that are long gone.

    A worker's absence counts from when `rollbook serve`, or an earlier prune, first saw it.
    """
    seconds = seconds_of("--older-than", older_than) or 0
    async with connected(etcd) as connection:
        results = await watchers.prune_marks(connection, scope, older_than=seconds, dry_run=dry_run)
    if not (results or json):
        say("no departed worker has left a mark")
    return report(results, "pruned", dry_run, json)
