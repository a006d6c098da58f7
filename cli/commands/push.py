"""`push`."""

import logging
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from rollbook.discovery import InvalidInput
from rollbook.discovery._support.secrets import secret_from_env
from rollbook.discovery.format.keys import format_scope, parse_scope
from rollbook.watchers import Selector
from rollbook.watchers.driving.push import pushing
from rollbook.watchers.driving.push.ledger import default_ledger
from rollbook.watchers.outputs.http_workers import http_url
from rollbook.watchers.outputs.options import refuse_preferences

from ..options import EtcdOption, RelayOption, ScopeArgument, WhereOption
from ..output import say, warn
from ..runner import command
from ..watching import watched_patiently


@command(log=logging.WARNING, endless=True)
async def push(
    to: Annotated[str, Option(metavar="URL", help="The router, as http://HOST:PORT.", show_default=False)],
    scope: ScopeArgument = "",
    where: WhereOption = None,
    owner: Annotated[
        str | None,
        Option(metavar="NAME", help="Marks the workers that this push adds. [default: its scope and conditions]"),
    ] = None,
    state: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Where to note them, for a router that keeps no labels. [default: in ~/.local/state/rollbook]",
        ),
    ] = None,
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> None:
    """Keep an SGLang or a vLLM router's workers equal to the fleet, until interrupted.

    It removes only workers that it added, and drains wait until the router has let go. One router serves one model.
    ROLLBOOK_ROUTER_API_KEY holds the router's key, and ROLLBOOK_ENGINE_API_KEY the one that it is to use on engines.
    """
    url, selector = http_url(to, "--to"), Selector.parse(where or ())
    refuse_preferences(selector)
    if selector.role == "encode":
        raise InvalidInput("role=encode gives no worker: neither router has that role")
    owner = owner or f"{format_scope(parse_scope(scope)) or 'everything'}: {selector}"
    keys = secret_from_env("ROLLBOOK_ROUTER_API_KEY"), secret_from_env("ROLLBOOK_ENGINE_API_KEY")
    destination = pushing.Destination(url, owner, state or default_ledger(url, owner), *keys)
    async with watched_patiently(etcd, relay, scope, selector) as fleet:
        await pushing.push(fleet, destination, lambda line: say(f"{time.strftime('%H:%M:%S')} {line}"), warn)
