"""`bootstrap`."""

import json
import os
import re
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from rollbook.discovery import InvalidInput
from rollbook.discovery._support.addresses import asks_for_tls, parse_address
from rollbook.discovery._support.secrets import pem_from_env
from rollbook.discovery.format.keys import format_scope, parse_scope
from rollbook.watchers import Selector
from rollbook.watchers.outputs.http_workers import is_ip
from rollbook.watchers.outputs.options import DEFAULT_LISTEN, refuse_preferences
from rollbook.watchers.outputs.xds.bootstrap import TOKEN_PLACEHOLDER, Json, Tls, envoy_bootstrap, grpc_bootstrap
from rollbook.watchers.sources.relay import listed_relays, relay_addresses

from ..options import ScopeArgument, WhereOption
from ..output import warn
from ..runner import command
from ..streams import write

bootstrap = Typer(no_args_is_help=True, help="Print what Envoy or gRPC needs to follow `rollbook serve` over xDS.")

Relays = Annotated[
    str | None, Option("--relay", metavar="HOST:PORT,...", help="The gRPC port of `serve`. [default: ROLLBOOK_RELAY]")
]


@bootstrap.command()
@command()
async def envoy(
    scope: ScopeArgument = "",
    relay: Relays = None,
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Where Envoy takes requests.")] = DEFAULT_LISTEN,
    where: WhereOption = None,
    session_header: Annotated[
        str, Option(metavar="NAME", help="Equal values stay on one worker. '' turns that off.")
    ] = "x-session-id",
    engine_ca: Annotated[
        Path | None, Option(metavar="FILE", help="On Envoy's host: the authorities that vouch for https workers.")
    ] = None,
    admin: Annotated[str | None, Option(metavar="HOST:PORT", help="For Envoy's own page and metrics.")] = None,
) -> None:
    """Print all that Envoy needs to be an OpenAI-compatible gateway to the fleet.

    It holds no secret: Envoy reads ROLLBOOK_TOKEN from its own environment, and finds the ROLLBOOK_TLS_* files or
    variables that are set here.

    \b
      rollbook bootstrap envoy --relay 127.0.0.1:7380 prod > envoy.json
      envoy -c envoy.json
    """
    if not re.fullmatch(r"[\w-]{0,100}", session_header, re.ASCII):
        raise InvalidInput(f"{session_header!r} is not a header's name")
    document = envoy_bootstrap(
        *_reach(relay),
        _node(scope, where),
        _own_address(listen, "--listen"),
        session_header.lower(),
        str(engine_ca.absolute()) if engine_ca else None,
        admin and _own_address(admin, "--admin"),
    )
    if os.environ.get("ROLLBOOK_TOKEN_FILE"):
        warn('Envoy reads no token file; start it with ROLLBOOK_TOKEN="$(cat "$ROLLBOOK_TOKEN_FILE")"')
    _print(document)


@bootstrap.command()
@command()
async def grpc(scope: ScopeArgument = "", relay: Relays = None, where: WhereOption = None) -> None:
    """Print what a gRPC client needs to call xds:///MODEL, on the workers with the label protocol=grpc.

    \b
      rollbook bootstrap grpc --relay 127.0.0.1:7380 prod > xds.json
      export GRPC_XDS_BOOTSTRAP=xds.json
    """
    relays, tls = _reach(relay)
    if any(source and "filename" not in source for source in tls or ()):
        raise InvalidInput("gRPC reads certificates only from files; use the _FILE forms of ROLLBOOK_TLS_*")
    has_token = bool(os.environ.get("ROLLBOOK_TOKEN") or os.environ.get("ROLLBOOK_TOKEN_FILE"))
    document = grpc_bootstrap(relays, tls, _node(scope, where), has_token)
    if has_token:
        warn(f"put the token in place of {TOKEN_PLACEHOLDER}, as envsubst does")
    _print(document)


def _reach(relay: str | None) -> tuple[list[str], Tls | None]:
    listed, tls = listed_relays(relay), Tls(*(_source(f"ROLLBOOK_TLS_{name}") for name in ("CA", "CERT", "KEY")))
    if (tls.cert is None) != (tls.key is None):
        raise InvalidInput("ROLLBOOK_TLS_CERT and ROLLBOOK_TLS_KEY go together; only one of them is set")
    return relay_addresses(relay), tls if any(tls) or any(map(asks_for_tls, listed)) else None


def _source(variable: str) -> Json | None:
    """A file need not be on this host."""
    if path := os.environ.get(f"{variable}_FILE"):
        return {"filename": os.path.abspath(path)}
    return {"environment_variable": variable} if pem_from_env(variable) else None


def _node(scope: str, where: list[str] | None) -> Json:
    refuse_preferences(Selector.parse(where or ()))
    return {"scope": format_scope(parse_scope(scope)), "where": where or []}


def _own_address(text: str, option: str) -> str:
    host, _, port = parse_address(text).rpartition(":")
    host = "127.0.0.1" if host == "localhost" else host
    if not is_ip(host) or asks_for_tls(text):
        raise InvalidInput(f"{option} must be IP:PORT, such as 127.0.0.1:8080 or 0.0.0.0:8080")
    return f"{host}:{port}"


def _print(document: Json) -> None:
    write(json.dumps(document, indent=2, ensure_ascii=False) + "\n")
