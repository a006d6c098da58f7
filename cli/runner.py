"""Running a command: its event loop, signals, logging, and the exit status of each error."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, NoReturn, ParamSpec

import anyio

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.rpc import default_grpc_variable
from rollbook.discovery._support.tasks import leaves
from rollbook.discovery.errors import EtcdError, InvalidInput, RollbookError, UnknownWorker

from . import streams
from .output import plain, warn
from .telemetry import exporting

P = ParamSpec("P")

FAILED, BAD_INPUT, UNAVAILABLE, NOT_FOUND, CANNOT_KNOW = 1, 2, 3, 4, 5
_STATUSES = ((InvalidInput, BAD_INPUT), (EtcdError, UNAVAILABLE), (UnknownWorker, NOT_FOUND), (RollbookError, FAILED))

_SIGNALLED, _BROKEN_PIPE = 128, 141
# What is handed on to another program may hold any bytes.
_PASSED_ON = "launch", "shell", "reload"

_graceful: list[Latest[int]] = []


def stop_gracefully(stops: Latest[int]) -> None:
    """From now on, signals are counted in `stops`, and don't cancel the command."""
    _graceful[:] = [stops]


def command(
    *, log: int = logging.ERROR, endless: bool | str = False, uvloop: bool = False
) -> Callable[[Callable[P, Awaitable[int | None]]], Callable[P, None]]:
    """For an `endless` command, a signal is the normal way to end. A string names the flag that makes it so.

    A command ends when its output can't be written, unless it is endless and keeps a log or an `output` file.
    `uvloop` is for one whose event loop is busy enough to repay the import.
    """
    options = {"use_uvloop": uvloop and sys.platform != "win32"}

    def decorate(body: Callable[P, Awaitable[int | None]]) -> Callable[P, None]:
        @wraps(body)
        def run(*args: P.args, **kwargs: P.kwargs) -> None:
            writer = _log_from(log)
            default_grpc_variable("GRPC_VERBOSITY", "NONE")  # We report its errors ourselves.
            is_endless = bool(kwargs[endless] if isinstance(endless, str) else endless)
            needs_reader = not (is_endless and (log < logging.ERROR or kwargs.get("output")))
            status = FAILED
            with exporting():
                try:
                    _check_texts(kwargs)
                    work = partial(body, *args, **kwargs)
                    status = anyio.run(_until_ended, work, is_endless, needs_reader, backend_options=options)
                except* RollbookError as errors:
                    writer.flush()
                    status = _report(errors)
                except* BrokenPipeError:
                    status = _BROKEN_PIPE
            writer.flush()
            _exit(status)

        return run

    return decorate


def _check_texts(arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and name not in _PASSED_ON and text != text.encode(errors="replace").decode():
                raise InvalidInput(f"{text!r} is not valid UTF-8")


async def _until_ended(body: Callable[[], Awaitable[int | None]], endless: bool, needs_reader: bool) -> int:
    loop, ended = asyncio.get_running_loop(), list[int]()

    def end(status: int) -> None:
        ended.append(status)
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(scope.cancel)

    def hear(number: int, _: object) -> None:
        streams.unblock()
        if _graceful:
            loop.call_soon_threadsafe(lambda: _graceful[0].set(_graceful[0].value + 1))
        else:
            end(0 if endless else _SIGNALLED + number)

    def lose_output(error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            end(0 if endless else _BROKEN_PIPE)
        else:
            warn(f"the output can't be written: {error.strerror}")
            end(FAILED)

    status = 0
    with anyio.CancelScope() as scope, _handling_signals(hear):
        if needs_reader:
            streams.on_lost_output.append(lose_output)
            if endless:
                streams.watch_reader()
        status = await body() or 0
    return ended[0] if ended else status


@contextmanager
def _handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Python's own handlers, and not the event loop's: they run during a blocked write, and on any system."""
    names = "SIGINT", "SIGTERM", "SIGHUP"
    numbers = [each for each in signal.Signals if each.name in names]
    # Under nohup, a hang-up stays ignored.
    heard = [each for each in numbers if each.name != "SIGHUP" or signal.getsignal(each) is not signal.SIG_IGN]
    before = {each: signal.signal(each, handler) for each in heard}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _report(error: BaseException) -> int:
    errors = leaves(error)
    for message in dict.fromkeys(line for each in errors for line in getattr(each, "lines", [str(each)])):
        warn(message)
    return next(status for kind, status in _STATUSES if isinstance(errors[0], kind))


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


def _log_from(level: int) -> logging.Handler:
    handler = streams.LogWriter()
    handler.setFormatter(_Lines("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("rollbook").addHandler(handler)
    logging.getLogger("rollbook").setLevel(level)
    logging.getLogger("aiohttp.server").addFilter(_is_not_a_clients_mistake)
    return handler


def _is_not_a_clients_mistake(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each request that is not HTTP, as from a gRPC client on the wrong port."""
    return not (record.exc_info and type(record.exc_info[1]).__module__ == "aiohttp.http_exceptions")


def _exit(status: int) -> NoReturn:
    """Without the interpreter's own clean-up, which would wait for a dead collector's exporter."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
