"""`taint`, `cordon`, `uncordon`, `drain` and `marks`."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import anyio
import typer
from typer import Argument, Option

from rollbook import watchers
from rollbook.discovery import Etcd, InvalidInput, RollbookError, UnknownWorker
from rollbook.watchers import Selector, WouldEmpty
from rollbook.watchers.control.actions import Draining, Outcome
from rollbook.watchers.fleet.entries import state_of
from rollbook.watchers.fleet.lookup import scope_of
from rollbook.watchers.outputs.snapshot_json import entry_document

from ..options import WORKER_HELP, EtcdOption, JsonOption, RelayOption, ScopeArgument, WhereOption, connected, watched
from ..output import age, listed, plain, print_json, print_table, say, warn
from ..runner import CANNOT_KNOW, FAILED, command

T = TypeVar("T")

WorkerArgument = Annotated[str | None, Argument(metavar="[WORKER]", help=f"{WORKER_HELP} Or give --scope or --where.")]
ScopeOption = Annotated[str | None, Option("--scope", metavar="SCOPE", help="Every worker of this scope.")]
DryRunOption = Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")]
ReasonOption = Annotated[str, Option("--reason", metavar="TEXT", show_default=False, help="Shown by ls and explain.")]
YesOption = Annotated[bool, Option("--yes", "-y", help="Go ahead even if a model is left with no worker.")]

taint = typer.Typer(
    no_args_is_help=True, help="Edit an operator's taints. They attract requests; to repel, use cordon."
)
marks = typer.Typer(no_args_is_help=True, help="Cordons and operators' taints, which outlive a worker's lease.")


def _target(scope: str | None, where: list[str] | None, dry_run: bool) -> dict[str, Any]:
    return {"scope": scope, "where": Selector.parse(where or ()), "dry_run": dry_run}


def _report(outcomes: list[Outcome], done: str, dry_run: bool, json: bool) -> int:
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


async def _confirmed(action: Callable[[bool], Awaitable[T]], yes: bool, dry_run: bool) -> T:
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


async def _refuse_a_worker_as_a_taint(etcd: Etcd, word: str) -> None:
    async with watchers.watch(etcd, scope_of(word)) as fleet:
        with suppress(UnknownWorker):
            named = watchers.find(fleet.current, word).name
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
        worker = taints.pop(0) if taints and not (scope or where) else None
        if not taints and edit != "set":
            raise InvalidInput(f"name a worker, and at least one taint to {edit}")
        arguments = _target(scope, where, dry_run)
        arguments[edit] = taints
        async with connected(etcd) as connection:
            if taints and not worker:
                await _refuse_a_worker_as_a_taint(connection, taints[0])
            return _report(await watchers.taint(connection, worker, **arguments), "changed", dry_run, json)


_add_taint_command("add", "Add taints.")
_add_taint_command("remove", "Remove taints that an operator added.")
_add_taint_command("set", "Replace the operator's taints. The worker's own stay.")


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
    target = _target(scope, where, dry_run)
    async with connected(etcd) as connection:
        outcomes = await _confirmed(
            lambda force: watchers.cordon(connection, worker, reason=reason, force=force, **target), yes, dry_run
        )
    return _report(outcomes, "cordoned", dry_run, json)


def _lifting(action: Callable[..., Awaitable[list[Outcome]]], done: str, summary: str) -> Callable[..., None]:
    async def lift(
        worker: WorkerArgument = None,
        scope: ScopeOption = None,
        where: WhereOption = None,
        dry_run: DryRunOption = False,
        json: JsonOption = False,
        etcd: EtcdOption = None,
    ) -> int:
        target = _target(scope, where, dry_run)
        async with connected(etcd) as connection:
            return _report(await action(connection, worker, **target), done, dry_run, json)

    lift.__doc__ = summary
    return command()(lift)


uncordon = _lifting(watchers.uncordon, "uncordoned", "Let a cordoned worker take requests again.")
marks.command("clear")(_lifting(watchers.clear_marks, "cleared", "Lift the cordon and the operator's taints."))


@command()
async def drain(
    worker: WorkerArgument = None,
    reason: ReasonOption = "",
    timeout: Annotated[float, Option(min=0.001, metavar="SECONDS", help="Give up waiting after this long.")] = 600,
    scope: ScopeOption = None,
    where: WhereOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
) -> int:
    """Cordon a worker, and wait until its engine is idle.

    Exits with 0 once it is, with 1 if the time runs out, and with 5 if the worker doesn't report its requests.
    It stays cordoned in every case.
    """
    target = _target(scope, where, dry_run)

    def show(now: Draining) -> None:
        busy = "waiting for its count" if now.in_flight is None else f"{now.in_flight} in flight"
        texts = {"busy": busy, "idle": "idle", "unknown": "it doesn't report its requests, so it may still be busy"}
        if dry_run:
            return
        if json:
            print_json(now._asdict())
        else:
            say(f"{now.worker} is cordoned; {texts[now.phase]}")

    async def wait(force: bool) -> list[Draining]:
        with anyio.move_on_after(timeout):
            return await watchers.drain(connection, worker, reason=reason, force=force, progress=show, **target)
        raise RollbookError(f"not idle after {timeout:g} s; what was cordoned stays so")

    async with connected(etcd) as connection:
        drained = await _confirmed(wait, yes, dry_run)
    if dry_run:
        return _report([Outcome(each.worker, True) for each in drained], "drained", dry_run, json)
    return CANNOT_KNOW if any(each.phase == "unknown" for each in drained) else 0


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
