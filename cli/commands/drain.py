"""`drain`."""

from typing import Annotated

import anyio
from typer import Option

from rollbook import watchers
from rollbook.discovery import RollbookError
from rollbook.discovery.frontends.drain_rule import Draining
from rollbook.watchers.control.target import ActionResult

from ..acting import (
    DryRunOption,
    ForOption,
    HoldOption,
    ReasonOption,
    ScopeOption,
    WorkerArgument,
    YesOption,
    confirmed,
    located,
    report,
    seconds_of,
    target_arguments,
)
from ..options import EtcdOption, JsonOption, WhereOption, connected
from ..output import print_json, say
from ..pacing import paced
from ..runner import CANNOT_KNOW, command


@command()
async def drain(
    worker: WorkerArgument = None,
    reason: ReasonOption = "",
    timeout: Annotated[float, Option(min=0.001, metavar="SECONDS", help="Give up waiting after this long.")] = 600,
    wait: Annotated[bool, Option("--wait", help="Wait until the model's minimum allows it.")] = False,
    hold: HoldOption = None,
    duration: ForOption = None,
    scope: ScopeOption = None,
    where: WhereOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
) -> int:
    """Cordon a worker, and wait until every frontend has let go of it and its engine is idle.

    Exits with 0 on proof of that, with 1 if the time runs out, and with 5 if there can be no proof.
    It stays cordoned in every case.
    """
    target = target_arguments(scope, where, dry_run)
    target |= {"hold": hold, "duration": seconds_of("--for", duration)}
    latest: dict[str, Draining] = {}

    def show(now: Draining) -> None:
        if json:
            print_json(now._asdict())
        else:
            say(describe_draining(now))

    def note(now: Draining) -> None:
        latest[now.worker] = now
        if not dry_run:
            progress(now)

    async def run(force: bool) -> list[Draining]:
        with anyio.move_on_after(timeout):
            return await watchers.drain(
                connection, worker, reason=reason, force=force, wait=wait, progress=note, **target
            )
        last = [describe_draining(each) for each in reversed(latest.values()) if each.phase == "busy"][:1]
        raise RollbookError("; ".join([f"not idle after {timeout:g} s", *last, "what was cordoned stays so"]))

    async with connected(etcd) as connection:
        worker = await located(connection, worker)
        with paced(show, lambda now: now.phase == "busy" and not json) as progress:
            drained = await confirmed(run, yes, dry_run)
    if dry_run:
        planned = [ActionResult(each.worker, not each.note, note=each.note, unsure=bool(each.note)) for each in drained]
        return report(planned, "drained", dry_run, json)
    return CANNOT_KNOW if any(each.phase == "unknown" for each in drained) else 0


def describe_draining(now: Draining) -> str:
    if not now.is_cordoned:
        return f"{now.worker}: {now.note or f'waiting for {now.waiting_for[0]}'}"
    count = f"{now.in_flight} in flight" if now.in_flight else ""
    waiting = f"waiting for {', '.join(now.waiting_for)}" if now.waiting_for else ""
    end = {"busy": "", "idle": "idle", "unknown": f"it may still be busy: {now.note}"}[now.phase]
    return "; ".join(filter(None, (f"{now.worker} is cordoned", count, waiting, end)))
