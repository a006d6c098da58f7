"""`drain`."""

from typing import Annotated

import anyio
from typer import Option

from rollbook import watchers
from rollbook.discovery import RollbookError
from rollbook.watchers.control.drain import Draining
from rollbook.watchers.control.target import ActionResult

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
from ..output import print_json, say
from ..runner import CANNOT_KNOW, command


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
    target = target_arguments(scope, where, dry_run)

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
        drained = await confirmed(wait, yes, dry_run)
    if dry_run:
        return report([ActionResult(each.worker, True) for each in drained], "drained", dry_run, json)
    return CANNOT_KNOW if any(each.phase == "unknown" for each in drained) else 0
