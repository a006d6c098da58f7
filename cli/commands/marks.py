"""`marks`."""

import typer

from rollbook import watchers
from rollbook.watchers.fleet.entries import state_of
from rollbook.watchers.outputs.snapshot_json import entry_document

from ..acting import lifting_command
from ..options import EtcdOption, JsonOption, RelayOption, ScopeArgument, watched
from ..output import age, listed, print_json, print_table, say
from ..runner import command

marks = typer.Typer(no_args_is_help=True, help="Cordons and operators' taints, which outlive a worker's lease.")


@marks.command("ls")
@command()
async def list_marks(
    scope: ScopeArgument = "", json: JsonOption = False, etcd: EtcdOption = None, relay: RelayOption = None
) -> None:
    """List the marks, also those of workers that have gone."""
    async with watched(etcd, relay, scope, None) as fleet:
        marked = sorted((each for each in fleet.current.verdicts() if each.mark), key=lambda each: each.name)
    if json:
        print_json({"marks": [entry_document(each) for each in marked]})
    elif marked:
        print_table(
            ("WORKER", "STATE", "CORDONED", "TAINTS", "REASON"),
            (
                (each.name, state_of(each), age(mark.since) if mark.cordoned else "", listed(mark.taints), mark.reason)
                for each in marked
                if (mark := each.mark)
            ),
        )
    else:
        say("no marks")


marks.command("clear")(lifting_command(watchers.clear_marks, "cleared", "Lift the cordon and the operator's taints."))
