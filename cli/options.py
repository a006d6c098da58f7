"""The options that several commands share, and the connections that they lead to."""

import os
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Annotated

from typer import Argument, Option

from rollbook.discovery import Etcd, InvalidInput, connect
from rollbook.discovery._support.addresses import reachable_url
from rollbook.discovery.etcd.settings import start_timeout

# A person at a terminal wants to hear at once that etcd is not there.
_PATIENCE = 3.0

EtcdOption = Annotated[
    str | None,
    Option("--etcd", metavar="HOST:PORT,...", help="etcd's endpoints. [default: ETCD_ENDPOINTS, or localhost]"),
]
RelayOption = Annotated[
    str | None,
    Option(
        "--relay", metavar="HOST:PORT,...", help="Read through `rollbook serve`, not etcd. [default: ROLLBOOK_RELAY]"
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
WideOption = Annotated[bool, Option("--wide", help="Show everything, and keep each row on one line.")]
ScopeArgument = Annotated[
    str,
    Argument(metavar="[SCOPE]", show_default=False, help="NAMESPACE[.COMPONENT[.ENDPOINT]]; by default, everything."),
]
WhereOption = Annotated[
    list[str] | None,
    Option(
        "--where",
        "-w",
        metavar="CONDITION",
        help="Only workers with model=M, role=R, weight_version=V, label=K=V, topology=K=V, taint=T or avoid=T."
        " Repeatable.",
    ),
]
WORKER_HELP = "A worker's name, or an id or URL that is unambiguous."


def patience() -> float:
    return start_timeout(_PATIENCE)


def connected(etcd: str | None) -> AbstractAsyncContextManager[Etcd]:
    return connect(etcd, timeout=patience(), cache_dir="")  # A command that acts must see etcd itself.


def is_relayed(etcd: str | None, relay: str | None) -> bool:
    return bool(relay or (os.environ.get("ROLLBOOK_RELAY") and not etcd))


async def as_registered(worker: str, servers: Iterable[str]) -> str:
    """A URL such as http://0.0.0.0:8000, as `register` on this host stores it. Any other text stays as it is."""
    with suppress(ValueError, InvalidInput):
        url = worker.strip() if "://" in worker else f"http://{worker.strip()}"
        if ":" in worker and (stored := await reachable_url(url, servers)) != url:
            return stored
    return worker
