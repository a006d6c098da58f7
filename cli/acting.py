"""What the commands that act on workers share: their options, the confirmation and the report."""

import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import anyio
from typer import Argument, Option

from rollbook.discovery import RollbookError
from rollbook.watchers import Selector, WouldEmpty
from rollbook.watchers.control.actions import ActionResult

from .options import WORKER_HELP, EtcdOption, JsonOption, WhereOption, connected
from .output import plain, print_json, print_table, warn
from .runner import FAILED, command

T = TypeVar("T")

WorkerArgument = Annotated[str | None, Argument(metavar="[WORKER]", help=f"{WORKER_HELP} Or give --scope or --where.")]
ScopeOption = Annotated[str | None, Option("--scope", metavar="SCOPE", help="Every worker of this scope.")]
DryRunOption = Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")]
ReasonOption = Annotated[str, Option("--reason", metavar="TEXT", show_default=False, help="Shown by ls and explain.")]
YesOption = Annotated[bool, Option("--yes", "-y", help="Go ahead even if a model is left with no worker.")]


def target_arguments(scope: str | None, where: list[str] | None, dry_run: bool) -> dict[str, Any]:
    return {"scope": scope, "where": Selector.parse(where or ()), "dry_run": dry_run}


def report(outcomes: list[ActionResult], done: str, dry_run: bool, json: bool) -> int:
    if json:
        print_json({"dry_run": dry_run, "workers": [outcome._asdict() for outcome in outcomes]})
    else:
        done = f"would be {done}" if dry_run else done
        print_table(
            (),
            (
                (name, f"failed: {error}" if error else done if changed else "unchanged")
                for name, changed, error in outcomes
            ),
        )
    return FAILED if any(outcome.error for outcome in outcomes) else 0


async def confirmed(action: Callable[[bool], Awaitable[T]], yes: bool, dry_run: bool) -> T:
    try:
        return await action(yes)
    except WouldEmpty as error:
        if dry_run:
            warn(f"{error}, so it needs a confirmation or --yes")
        elif not sys.stdin.isatty():
            raise WouldEmpty(f"{error}; to go ahead, add --yes") from None
        else:
            print(f"{plain(str(error))}. Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
            await anyio.wait_readable(sys.stdin.fileno())
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise RollbookError("nothing was changed") from None
    return await action(True)


def lifting_command(
    action: Callable[..., Awaitable[list[ActionResult]]], done: str, summary: str
) -> Callable[..., None]:
    async def lift(
        worker: WorkerArgument = None,
        scope: ScopeOption = None,
        where: WhereOption = None,
        dry_run: DryRunOption = False,
        json: JsonOption = False,
        etcd: EtcdOption = None,
    ) -> int:
        target = target_arguments(scope, where, dry_run)
        async with connected(etcd) as connection:
            return report(await action(connection, worker, **target), done, dry_run, json)

    lift.__doc__ = summary
    return command()(lift)
