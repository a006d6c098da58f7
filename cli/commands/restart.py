"""`restart`."""

import re
from typing import Annotated

from typer import Option

from rollbook import watchers
from rollbook.watchers.control.restart.passage import Step

from ..acting import (
    DryRunOption,
    ReasonOption,
    ScopeOption,
    WorkerArgument,
    YesOption,
    confirmed,
    located,
    target_arguments,
)
from ..options import EtcdOption, JsonOption, WhereOption, connected
from ..output import print_json, say, warn
from ..pacing import paced
from ..runner import CANNOT_KNOW, command

_TEXTS = {"planned": "would be restarted", "held": "stays cordoned", "unsure": "left alone"}
_TEXTS_WITH_NO_RESTART = {"planned": "the command would be run", "restarting": "running the command"}


@command()
async def restart(
    worker: WorkerArgument = None,
    scope: ScopeOption = None,
    where: WhereOption = None,
    max_unavailable: Annotated[int, Option(min=1, metavar="N", help="Workers or groups that are out at once.")] = 1,
    shell: Annotated[
        str | None,
        Option(
            "--exec",
            metavar="COMMAND",
            help="Run this here to restart one. It gets ROLLBOOK_WORKER, ROLLBOOK_WORKER_URL and ROLLBOOK_WORKER_HOST.",
        ),
    ] = None,
    no_restart: Annotated[
        bool, Option("--no-restart", help="The command leaves the engine running, as a weight update does.")
    ] = False,
    timeout: Annotated[float, Option(min=0.001, metavar="SECONDS", help="For each step of each worker.")] = 1800,
    allow_unproved: Annotated[
        bool, Option("--allow-unproved", help="Go on when a drain has no proof. Requests may be lost.")
    ] = False,
    from_start: Annotated[bool, Option("--from-start", help="Also redo what an interrupted run has done.")] = False,
    reason: ReasonOption = "",
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
) -> int:
    """Restart workers in turn, each once it is proved idle, and wait until it is back.

    A sidecar restarts the engine that it launched; any other takes --exec. It stops at the first failure, with 1,
    or with 5 if a drain has no proof. Run it again to carry on.
    """

    def show(step: Step) -> None:
        if json:
            print_json(step._asdict())
        else:
            note = re.sub(f"^{re.escape(step.worker)} ", "it ", step.note)
            texts = _TEXTS | _TEXTS_WITH_NO_RESTART if no_restart else _TEXTS
            say(f"{step.worker}: {texts.get(step.stage, step.stage)}{note and '; '}{note}")

    async def run(force: bool) -> list[Step]:
        return await watchers.restart(
            connection,
            worker,
            max_unavailable=max_unavailable,
            command=shell,
            restarts=not no_restart,
            timeout=timeout,
            force=force,
            allow_unproved=allow_unproved,
            from_start=from_start and (dry_run or force == yes),  # After a confirmation, it carries on.
            reason=reason,
            progress=progress,
            **target_arguments(scope, where, dry_run),
        )

    async with connected(etcd) as connection:
        worker = await located(connection, worker)
        try:
            with paced(show, lambda step: step.stage == "draining" and bool(step.note)) as progress:
                steps = await confirmed(run, yes, dry_run)
        except watchers.Unproved as error:
            warn(f"{error}; to restart it all the same, add --allow-unproved")
            return CANNOT_KNOW
    return CANNOT_KNOW if any(step.stage == "unsure" for step in steps) else 0
