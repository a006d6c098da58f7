"""`watch`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from rollbook.discovery import InvalidInput
from rollbook.watchers.outputs.feeds import FEEDS
from rollbook.watchers.outputs.file import replace_file
from rollbook.watchers.outputs.snapshot_json import encode, snapshot_document

from ..options import EtcdOption, RelayOption, ScopeArgument, WhereOption, watched
from ..output import print_json, say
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
                replace_file(output, encode(FEEDS[feed](snapshot)) + b"\n")
            if json:
                print_json(snapshot_document(snapshot))
            elif older is None:
                print_snapshot(snapshot)
            else:
                status = [standing(snapshot)] if snapshot.status != older.status else []
                for line in (*status, *describe_changes(older, snapshot.changes_since(older))):
                    say(f"{time.strftime('%H:%M:%S')} {line}")
            older = snapshot
