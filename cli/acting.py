"""What the commands that act on workers share: their options, the confirmation and the report."""

import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import anyio
from typer import Argument, Option

from rollbook.discovery import Etcd, InvalidInput, RollbookError, UnknownWorker
from rollbook.watchers import Selector, WouldEmpty
from rollbook.watchers.control.target import ActionResult, find_workers

from .options import WORKER_HELP, as_registered
from .output import plain, print_json, print_table, warn
from .runner import CANNOT_KNOW, FAILED

T = TypeVar("T")

WorkerArgument = Annotated[str | None, Argument(metavar="[WORKER]", help=f"{WORKER_HELP} Or give --scope or --where.")]
ScopeOption = Annotated[str | None, Option("--scope", metavar="SCOPE", help="Every worker of this scope.")]
DryRunOption = Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")]
ReasonOption = Annotated[str, Option("--reason", metavar="TEXT", show_default=False, help="Shown by ls and explain.")]
YesOption = Annotated[bool, Option("--yes", "-y", help="Go ahead even if a model falls below its minimum.")]
HoldOption = Annotated[
    str | None,
    Option("--hold", metavar="NAME", help="Keeps this cordon apart from others. [default: worker, or scope]"),
]
ForOption = Annotated[str | None, Option("--for", metavar="TIME", help="The hold expires after 90s, 15m, 2h or so.")]

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def target_arguments(scope: str | None, where: list[str] | None, dry_run: bool) -> dict[str, Any]:
    return {"scope": scope, "where": Selector.parse(where or ()), "dry_run": dry_run}


async def located(etcd: Etcd, worker: str | None) -> str | None:
    """The worker as it was given, unless that is a URL which `register` on this host would have changed."""
    if worker is None or (stored := await as_registered(worker, etcd.settings.addresses)) == worker:
        return worker
    with suppress(UnknownWorker):
        await find_workers(etcd, stored)
        return stored
    return worker


def seconds_of(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    if not re.fullmatch(r"(\d+(\.\d+)?[smhd])+|\d+(\.\d+)?", text):
        raise InvalidInput(f"{flag} is {text!r}; it must be a time such as 90s, 15m, 1h30m or 2d")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(r"([\d.]+)([smhd]?)", text))


def report(results: list[ActionResult], done: str, dry_run: bool, json: bool) -> int:
    if json:
        print_json({"dry_run": dry_run, "workers": [result._asdict() for result in results]})
    else:
        done = f"would be {done}" if dry_run else done
        print_table((), ((each.worker, _describe(each, done)) for each in results))
    return FAILED if any(each.error for each in results) else CANNOT_KNOW if any(each.unsure for each in results) else 0


def _describe(result: ActionResult, done: str) -> str:
    what = f"failed: {result.error}" if result.error else done if result.changed else "unchanged"
    what = what.replace("uncordoned", "released from one hold") if result.note else what
    return f"{what}; {result.note}" if result.note else what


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
                raise RollbookError("it was not confirmed") from None
    return await action(True)
