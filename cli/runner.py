"""Running a command: its event loop, signals, logging, and the exit status of each error."""

import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, NoReturn, ParamSpec

import anyio

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.rpc import default_grpc_variable
from rollbook.discovery._support.tasks import background, leaves
from rollbook.discovery.errors import EtcdError, InvalidInput, RollbookError, UnknownWorker

from .output import plain, warn
from .telemetry import exporting

P = ParamSpec("P")

FAILED, BAD_INPUT, UNAVAILABLE, NOT_FOUND, CANNOT_KNOW = 1, 2, 3, 4, 5
_STATUSES = ((InvalidInput, BAD_INPUT), (EtcdError, UNAVAILABLE), (UnknownWorker, NOT_FOUND), (RollbookError, FAILED))

_graceful: list[Latest[int]] = []


def stop_gracefully(stops: Latest[int]) -> None:
    """From now on, signals are counted in `stops`, and don't cancel the command."""
    _graceful[:] = [stops]


def command(
    *, log: int = logging.ERROR, endless: bool = False
) -> Callable[[Callable[P, Awaitable[int | None]]], Callable[P, None]]:
    """For an `endless` command, a signal is the normal way to end."""

    def decorate(body: Callable[P, Awaitable[int | None]]) -> Callable[P, None]:
        @wraps(body)
        def run(*args: P.args, **kwargs: P.kwargs) -> None:
            _log_from(log)
            default_grpc_variable("GRPC_VERBOSITY", "NONE")  # We report its errors ourselves.
            status = FAILED
            with exporting():
                try:
                    status = anyio.run(_until_signalled, partial(body, *args, **kwargs), endless)
                except* RollbookError as errors:
                    status = _report(errors)
                except* BrokenPipeError:
                    status = 0 if endless else 128 + signal.SIGPIPE
            _exit(status)

        return run

    return decorate


async def _until_signalled(body: Callable[[], Awaitable[int | None]], endless: bool) -> int:
    status = 0

    async def listen(signals: Any) -> None:
        nonlocal status
        async for number in signals:
            if _graceful:
                _graceful[0].set(_graceful[0].value + 1)
            else:
                status = 0 if endless else 128 + number
                tasks.cancel_scope.cancel()

    # Under nohup, a hang-up stays ignored.
    hangup = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN else []
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hangup) as signals:
        async with background() as tasks:
            tasks.start_soon(listen, signals)
            status = await body() or 0
    return status


def _report(error: BaseException) -> int:
    errors = leaves(error)
    for message in dict.fromkeys(line for each in errors for line in getattr(each, "lines", [str(each)])):
        warn(message)
    return next(status for kind, status in _STATUSES if isinstance(errors[0], kind))


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


def _log_from(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("rollbook").addHandler(handler)
    logging.getLogger("rollbook").setLevel(level)
    logging.getLogger("aiohttp.server").addFilter(_is_not_a_clients_mistake)


def _is_not_a_clients_mistake(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each request that is not HTTP, as from a gRPC client on the wrong port."""
    return not (record.exc_info and type(record.exc_info[1]).__module__ == "aiohttp.http_exceptions")


def _exit(status: int) -> NoReturn:
    """Without the interpreter's own clean-up, which would wait for a dead collector's exporter."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
