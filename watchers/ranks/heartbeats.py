"""Finding a rank that is frozen or cut off, and never one that is only busy.

Beside its streams, a member has one connection to each of its leaders, on which both ends send a byte now and then.
No thread could be relied on for that, since one long call into C can hold the GIL. So a small process does it.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import anyio

from rollbook.discovery._support.telemetry import log

from . import heartbeat_process
from .heartbeat_process import BEAT
from .sockets import not_inherited

_MISSES = 10


@dataclass
class _Line:
    socket: socket.socket
    misses: int | None = None
    """None until the first beat, since the other end may be too busy to start."""


class Heartbeats:
    """Calls `on_silence` with a rank that has not been heard for `silence` seconds.

    Misses are counted and not timed, so a pause of this process is never held against another. A line that is closed
    is dropped without a verdict: the streams tell whether that was a goodbye.
    """

    def __init__(self, silence: float, on_silence: Callable[[int], None]) -> None:
        self._interval, self._on_silence = silence / _MISSES, on_silence
        self._lines: dict[int, _Line] = {}
        self._sender: subprocess.Popen[bytes] | None = None
        self._handover: socket.socket | None = None

    def add(self, rank: int, sock: socket.socket) -> None:
        """Takes the socket out of TLS. A beat says nothing, and the keys stay in this process."""
        self._drop(rank)
        self._lines[rank] = line = _Line(not_inherited(socket.socket(fileno=sock.detach())))
        line.socket.setblocking(False)
        self._handover = self._handover or self._start_sender()
        with suppress(OSError):
            line.socket.send(BEAT)
            socket.send_fds(self._handover, [BEAT], [line.socket.fileno()])

    async def listen(self) -> None:
        while True:
            await anyio.sleep(self._interval)
            for rank, line in list(self._lines.items()):
                self._check(rank, line)

    def close(self) -> None:
        for rank in list(self._lines):
            self._drop(rank)
        if self._handover:
            self._handover.close()
        if self._sender:
            self._sender.kill()
            self._sender.wait()

    def _check(self, rank: int, line: _Line) -> None:
        try:
            line.socket.send(BEAT)  # The sender may be gone, as after a SIGTERM to all of a service.
            if line.socket.recv(4096):
                line.misses = 0
            else:
                self._drop(rank)
        except BlockingIOError:
            if line.misses is not None:
                line.misses += 1
                if line.misses == _MISSES:
                    self._drop(rank)
                    self._on_silence(rank)
        except ConnectionError:
            self._drop(rank)
        except OSError:  # The kernel has given up on the host.
            self._drop(rank)
            self._on_silence(rank)

    def _drop(self, rank: int) -> None:
        if line := self._lines.pop(rank, None):
            with line.socket, suppress(OSError):
                line.socket.shutdown(socket.SHUT_RDWR)  # Which ends the sender's copy too.

    def _start_sender(self) -> socket.socket:
        ours, its = map(not_inherited, socket.socketpair())
        command = sys.executable, "-I", "-S", heartbeat_process.__file__, str(os.getpid()), str(self._interval)
        try:
            with its:  # In a session of its own, it outlasts a Ctrl-C that the rank handles.
                self._sender = subprocess.Popen(command, stdin=its.fileno(), start_new_session=True)
        except OSError as error:
            log.warning("the heartbeat process can't start, so this rank is lost if it is busy for long: %s", error)
        return ours
