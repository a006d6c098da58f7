"""`taint`."""

from contextlib import suppress
from typing import Annotated

import typer
from typer import Argument

from rollbook import watchers
from rollbook.discovery import Etcd, InvalidInput, UnknownWorker
from rollbook.watchers.control.target import find_workers

from ..acting import DryRunOption, ScopeOption, located, report, target_arguments
from ..options import WORKER_HELP, EtcdOption, JsonOption, WhereOption, connected
from ..runner import command

taint = typer.Typer(
    no_args_is_help=True, help="Edit an operator's taints. They attract requests; to repel, use cordon."
)


async def _refuse_a_worker_as_a_taint(etcd: Etcd, word: str) -> None:
    with suppress(UnknownWorker):
        named = (await find_workers(etcd, word))[0].name
        raise InvalidInput(f"{word!r} is the worker {named}; name one worker, or else give --scope or --where")


def _add_taint_command(edit: str, summary: str) -> None:
    @taint.command(edit, help=summary)
    @command()
    async def _(
        words: Annotated[
            list[str] | None,
            Argument(metavar="[WORKER] TAINT...", help=f"{WORKER_HELP} Leave it out with --scope or --where."),
        ] = None,
        scope: ScopeOption = None,
        where: WhereOption = None,
        dry_run: DryRunOption = False,
        json: JsonOption = False,
        etcd: EtcdOption = None,
    ) -> int:
        taints = list(words or ())
        worker = taints.pop(0) if taints and scope is None and not where else None
        if not taints and edit != "set":
            raise InvalidInput(f"name a worker, and at least one taint to {edit}")
        arguments = target_arguments(scope, where, dry_run)
        arguments[edit] = taints
        async with connected(etcd) as connection:
            worker = await located(connection, worker)
            if taints and not worker:
                await _refuse_a_worker_as_a_taint(connection, taints[0])
            return report(await watchers.taint(connection, worker, **arguments), "changed", dry_run, json)


_add_taint_command("add", "Add taints.")
_add_taint_command("remove", "Remove taints that an operator added.")
_add_taint_command("set", "Replace the operator's taints. The worker's own stay.")
