"""Telling a failed connection from any other error, whichever client the user has."""

import asyncio
import errno
import socket
from typing import Literal

from rollbook.discovery.errors import RollbookError

Fault = Literal["unreachable", "broken"]
"""No connection could be made; or one broke, as a kept one can when nothing is wrong with the worker."""

# By name, so that none of these has to be installed: aiohttp's, and those of httpx, which `openai` wraps.
_UNREACHABLE = {"ClientConnectorError", "ConnectionTimeoutError", "ConnectError", "ConnectTimeout"}
_BROKEN = {
    *("ClientOSError", "ClientPayloadError", "ServerDisconnectedError"),
    *("ReadError", "WriteError", "RemoteProtocolError"),
}
_NO_ROUTE = errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH
_CUT = ConnectionError, asyncio.IncompleteReadError
_DEEPEST_CAUSE = 8


def fault_in(error: BaseException | None) -> Fault | None:
    for _ in range(_DEEPEST_CAUSE):
        if not isinstance(error, Exception) or isinstance(error, RollbookError):  # Ours tell of another worker.
            break
        names = {kind.__name__ for kind in type(error).__mro__}
        if names & _UNREACHABLE or isinstance(error, ConnectionRefusedError | socket.gaierror):
            return "unreachable"
        if isinstance(error, OSError) and error.errno in _NO_ROUTE:
            return "unreachable"
        if names & _BROKEN or isinstance(error, _CUT) or _is_unavailable(error, names):
            return "broken"
        error = error.__cause__
    return None


def _is_unavailable(error: Exception, names: set[str]) -> bool:
    """gRPC has one status for both faults."""
    return "AioRpcError" in names and error.code().name == "UNAVAILABLE"  # type: ignore[attr-defined]
