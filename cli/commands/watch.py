"""`watch`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

from rollbook.discovery import InvalidInput
from rollbook.discovery._support.addresses import parse_address
from rollbook.watchers import Selector, Snapshot
from rollbook.watchers.driving.file import Output, keep_file
from rollbook.watchers.outputs.feeds import FEEDS, Format
from rollbook.watchers.outputs.http_workers import http_url, locate
from rollbook.watchers.outputs.one_model import OneModel
from rollbook.watchers.outputs.options import DEFAULT_LISTEN, STAMP_PATH, RenderOptions
from rollbook.watchers.outputs.snapshot_json import snapshot_document

from ..options import EtcdOption, RelayOption, ScopeArgument, WhereOption
from ..output import print_json, say, warn
from ..runner import command
from ..tables import describe_changes, print_snapshot, standing
from ..watching import watched, watched_patiently


@command(endless=True)
async def watch(
    scope: ScopeArgument = "",
    where: WhereOption = None,
    json: Annotated[bool, Option("--json", help="Print each snapshot as one line of JSON.")] = False,
    output: Annotated[Path | None, Option(metavar="FILE", help="Keep this file current, by atomic rename.")] = None,
    feed: Annotated[
        str | None, Option(metavar="NAME", help=f"What --output writes: {', '.join(FEEDS)}. [default: snapshot]")
    ] = None,
    template: Annotated[Path | None, Option(metavar="FILE", help="A Jinja template, in place of a feed.")] = None,
    reload: Annotated[
        str | None, Option(metavar="COMMAND", help="A shell command to run after the file has changed.")
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help=f"Where nginx or HAProxy is to listen. [default: {DEFAULT_LISTEN}]"),
    ] = None,
    confirm: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Where the router tells which file it has loaded. [default: at --listen]",
        ),
    ] = None,
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> None:
    """Print the fleet, and then each change, until interrupted.

    With --output it also keeps a file current, such as a router's configuration, and drains wait for that router.
    """
    show = _print_document if json else _change_printer()
    if not output:
        given = {
            "--feed": feed != "snapshot" and feed,
            "--template": template,
            "--reload": reload,
            "--listen": listen,
            "--confirm": confirm,
        }
        if named := [name for name, value in given.items() if value]:
            raise InvalidInput(f"{named[0]} needs --output")
        async with watched(etcd, relay, scope, where) as fleet:
            async for snapshot in fleet:
                show(snapshot)
        return
    selector, format = Selector.parse(where or ()), _format(output, feed, template)
    if reload is not None and not reload.strip():
        raise InvalidInput("--reload is empty")
    options = RenderOptions(role=selector.role, listen=_listener(listen, format), model=OneModel(selector.model))
    if confirm and not (format.listens or template):
        raise InvalidInput("--confirm needs a file with a stamp: --feed nginx, --feed haproxy or a template")
    confirm = confirm and http_url(confirm, "--confirm")
    is_sole_way_in = format.listens and not confirm and options.listen.startswith(("127.", "[::1]:", "localhost:"))
    if format.listens:
        confirm = confirm or f"http://{options.own_address}{STAMP_PATH}"
    if reload and not confirm and format.is_routed_by:
        warn("without --confirm, drains trust the reload command to end only once the router has the file")
    async with (watched_patiently if reload else watched)(etcd, relay, scope, format.view_for(selector)) as fleet:
        await keep_file(fleet, Output(output, format, options, reload, confirm, is_sole_way_in), warn, show)


def _format(output: Path, feed: str | None, template: Path | None) -> Format:
    if template is None:
        if (feed := "snapshot" if feed is None else feed) not in FEEDS:
            raise InvalidInput(f"--feed is {feed!r}; it must be one of {', '.join(FEEDS)}")
        return FEEDS[feed]
    if feed:
        raise InvalidInput("give --feed or --template, not both")
    if template.resolve() == output.resolve():
        raise InvalidInput("--output would overwrite the template")
    from rollbook.watchers.outputs.template import template_format

    return template_format(template)


def _listener(listen: str | None, format: Format) -> str:
    if listen is None:
        return DEFAULT_LISTEN
    if not format.listens:
        raise InvalidInput("--listen is only for --feed nginx and --feed haproxy")
    if "://" in listen or not locate(f"http://{(address := parse_address(listen))}"):
        raise InvalidInput(f"--listen is {listen!r}; it must be HOST:PORT, with a port from 1 to 65535")
    return address


def _print_document(snapshot: Snapshot) -> None:
    print_json(snapshot_document(snapshot))


def _change_printer() -> Callable[[Snapshot], None]:
    older: Snapshot | None = None

    def show(snapshot: Snapshot) -> None:
        nonlocal older
        if older is None:
            print_snapshot(snapshot)
        else:
            status = [standing(snapshot)] if snapshot.status != older.status else []
            for line in (*status, *describe_changes(older, snapshot.changes_since(older))):
                say(f"{time.strftime('%H:%M:%S')} {line}")
        older = snapshot

    return show
