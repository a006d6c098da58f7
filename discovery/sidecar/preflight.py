"""What is refused before anything is registered or launched."""

import errno
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import anyio

from .._support.addresses import host_and_port, socket_address
from .._support.open_files import RESERVED_FILES, file_limit
from ..errors import InvalidInput
from .config import WorkerSpec

# The exit detector's connection, a probe, its look at the metrics, and a count.
_FILES_TO_PROBE = 4
# Its two streams, the guard's pipe, the claim on its port, and asyncio's handle on each of the two processes.
_FILES_TO_LAUNCH = 6


def files_needed(specs: Sequence[WorkerSpec]) -> int:
    return RESERVED_FILES + sum(
        _FILES_TO_PROBE * (spec.probe_kind != "none") + _FILES_TO_LAUNCH * bool(spec.command) for spec in specs
    )


def check_file_limit(specs: Sequence[WorkerSpec]) -> None:
    if (needed := files_needed(specs)) > (limit := file_limit()):
        raise InvalidInput(
            f"{len(specs):,} workers need up to {needed:,} open files, and the limit is {limit:,};"
            " raise it (ulimit -n, or LimitNOFILE= under systemd), or share them among several sidecars"
        )


def claim_port(url: str, claims: ExitStack) -> None:
    """An engine opens its port only when it has loaded. Until then, this keeps a second sidecar from launching one."""
    host, port = socket_address(url)
    address = host_and_port("127.0.0.1" if host in ("localhost", "0.0.0.0") else host, port)
    claim = claims.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    try:
        claim.bind(f"\0rollbook-port-{address[-80:]}")  # A name that only Linux has, and that ends with the process.
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InvalidInput(f"rollbook has already launched an engine for {address}; stop that one first") from None


async def check_port_is_free(url: str) -> None:
    if await listens(url):
        raise InvalidInput(
            f"another server already listens on {host_and_port(*socket_address(url))}; stop it, or choose another port"
        )


async def listens(url: str) -> bool:
    with anyio.move_on_after(2), suppress(OSError):
        await (await anyio.connect_tcp(*socket_address(url))).aclose()
        return True
    return False
