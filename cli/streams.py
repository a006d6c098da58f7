"""Standard output and error, which may be closed, full, or a pipe that nobody reads."""

import io
import logging
import os
import queue
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

_MOST_WAITING_LINES = 10_000
_FLUSH_SECONDS = 0.5

on_lost_output: list[Callable[[OSError], object]] = []
"""Each is told, from any thread, when standard output takes no more."""


def prepare() -> None:
    """A closed stream gets the null device, or the next socket would take its number, and our output with it."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _discard(number)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def write(data: str | bytes) -> None:
    """To standard output. It never raises: what can't be written is dropped, and `on_lost_output` hears why."""
    try:
        sys.stdout.write(data) if isinstance(data, str) else sys.stdout.buffer.write(data)
        sys.stdout.flush()
    except OSError as error:
        _lose_output(error)


def watch_reader() -> None:
    """Notice a pipe's reader leaving, without waiting for the next write to fail."""

    def wait() -> None:
        poll = select.poll()
        poll.register(1, 0)  # Errors and hang-ups are reported unasked.
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll()):
            _lose_output(BrokenPipeError())

    if hasattr(select, "poll"):
        threading.Thread(target=wait, daemon=True).start()


def unblock() -> None:
    """For a signal handler. A write that waits for a full pipe is tried again after it, and then goes nowhere."""
    for number in (1, 2):
        with suppress(OSError):
            if not select.select([], [number], [], 0)[1]:
                _discard(number)


def _lose_output(error: OSError) -> None:
    _discard(1)
    for listener in on_lost_output:
        listener(error)


def _discard(number: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null != number:
        os.dup2(null, number)
        os.close(null)
    os.set_inheritable(number, True)


class LogWriter(logging.Handler):
    """Writes to standard error from a thread, so that a blocked pipe costs lines of the log, and never a lease."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes | threading.Event] = queue.Queue(_MOST_WAITING_LINES)
        threading.Thread(target=self._copy, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def flush(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(reached := threading.Event())
            reached.wait(_FLUSH_SECONDS)

    def _copy(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
            else:
                with suppress(OSError):
                    os.write(2, line)
