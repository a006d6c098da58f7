"""`watch` and `wait`."""

import logging
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from rollbook.discovery import InvalidInput, RollbookError
from rollbook.watchers import Selector, Snapshot, routing
from rollbook.watchers.fleet.index import matching
from rollbook.watchers.outputs.feeds import FEEDS
from rollbook.watchers.outputs.snapshot_json import encode, snapshot_document

from ..options import EtcdOption, JsonOption, RelayOption, ScopeArgument, WhereOption, watched
from ..output import print_json, say, warn
from ..runner import command
from ..tables import describe_changes, print_snapshot, standing


@command(endless=True)
async def watch(
    scope: ScopeArgument = "",
    where: WhereOption = None,
    json: Annotated[bool, Option("--json", help="Print each snapshot as one line of JSON.")] = False,
    output: Annotated[Path | None, Option(metavar="FILE", help="Keep this file current, by atomic rename.")] = None,
    feed: Annotated[str, Option(metavar="NAME", help=f"What --output writes: {', '.join(FEEDS)}.")] = "snapshot",
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> None:
    """Print the fleet, and then each change, until interrupted."""
    if feed not in FEEDS:
        raise InvalidInput(f"--feed is {feed!r}; it must be one of {', '.join(FEEDS)}")
    if feed != "snapshot" and not output:
        raise InvalidInput("--feed needs --output")
    older = None
    async with watched(etcd, relay, scope, where) as fleet:
        async for snapshot in fleet:
            if output:
                _replace(output, encode(FEEDS[feed](snapshot)) + b"\n")
            if json:
                print_json(snapshot_document(snapshot))
            elif older is None:
                print_snapshot(snapshot)
            else:
                status = [standing(snapshot)] if snapshot.status != older.status else []
                for line in (*status, *describe_changes(older, snapshot.changes_since(older))):
                    say(f"{time.strftime('%H:%M:%S')} {line}")
            older = snapshot


def _replace(path: Path, content: bytes) -> None:
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InvalidInput(f"{path} is not a regular file")
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        with suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise InvalidInput(f"{path} can't be written: {error.strerror}") from None


@command(log=logging.WARNING)
async def wait(
    scope: ScopeArgument = "",
    minimum: Annotated[int, Option("--min", min=0, metavar="N", help="How many routable workers.")] = 1,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Count this model's workers, and wait until it is ready.")
    ] = None,
    timeout: Annotated[float, Option(min=0.001, metavar="SECONDS", help="Give up after this long.")] = 600,
    where: WhereOption = None,
    json: JsonOption = False,
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> None:
    """Wait until enough workers are routable. Exits with 1 if the time runs out."""
    deadline = time.monotonic() + timeout
    async with watched(etcd, relay, scope, where, timeout) as fleet:
        if sys.stderr.isatty() and (lacks := _lacks(fleet.current, minimum, model)):
            warn(f"waiting: {lacks}")
        try:
            snapshot = await fleet.wait_for(lambda now: not _lacks(now, minimum, model), deadline - time.monotonic())
        except TimeoutError:
            raise RollbookError(f"after {timeout:g} s, {_lacks(fleet.current, minimum, model)}") from None
    if json:
        print_json(snapshot_document(snapshot))
    else:
        say(f"{len(snapshot.workers)} routable; {standing(snapshot)}")


def _lacks(snapshot: Snapshot, minimum: int, model: str | None) -> str:
    if snapshot.status != "live":
        return f"the view is stale: {snapshot.error}"
    workers = matching(snapshot, Selector(model=model)) if model else snapshot.workers
    if len(workers) < minimum:
        return f"{len(workers)} of {minimum} workers{f' of {model}' if model else ''} are routable"
    if model:
        # The name may be an alias or an adapter, which is as ready as the model behind it.
        behind = {(worker.namespace, worker.model) for worker in workers.values()}
        found = [each for each in routing.models(snapshot) if (each.namespace, each.name) in behind]
        if not any(each.ready for each in found):
            return f"{model} is not ready: {'; '.join(found[0].lacks) if found else 'no worker is routable'}"
    return ""
