"""Whether this process can use gRPC. A fork copies gRPC's state without its threads, and the copy hangs or crashes."""

import gc
import os
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

import grpc

from ..errors import RollbookError

_THREAD_NAMES = ("event_engine", "grpc_global_tim")
_LONGEST_SHUTDOWN = 0.5


class ForkGuard:
    """Refuses gRPC to a process that was forked while gRPC ran. If all channels were closed, it stops gRPC first."""

    def __init__(self) -> None:
        self._channels: WeakSet[grpc.aio.Channel] = WeakSet()
        self._ran_before_import = _grpc_has_threads()
        self._used = self._has_garbage = self._ran_at_fork = self._inherited = False
        os.register_at_fork(before=self._before_fork, after_in_child=self._in_child)

    def check(self) -> None:
        if self._inherited:
            raise RollbookError(
                "this process was forked while its parent was using gRPC, which can't run in such a child;"
                " fork before connecting or after closing, or use the spawn method"
            )

    def track(self, channel: grpc.aio.Channel) -> grpc.aio.Channel:
        self._channels.add(channel)
        self._used = self._has_garbage = True
        return channel

    def _before_fork(self) -> None:
        self._ran_at_fork = self._inherited or any(
            each.get_state() is not grpc.ChannelConnectivity.SHUTDOWN for each in self._channels
        )
        if self._ran_at_fork:
            return
        if self._has_garbage:
            # gRPC stops when its last object is freed, and it keeps finished calls in reference cycles.
            self._has_garbage = False
            gc.collect()
            deadline = time.monotonic() + _LONGEST_SHUTDOWN
            while _grpc_has_threads() and time.monotonic() < deadline:
                time.sleep(0.002)
        # gRPC's own fork handlers, where they are on, can carry other libraries' blocking channels across.
        handlers_are_off = os.environ.get("GRPC_ENABLE_FORK_SUPPORT") == "0" and not self._ran_before_import
        self._ran_at_fork = (self._used or handlers_are_off) and _grpc_has_threads()

    def _in_child(self) -> None:
        self._inherited = self._ran_at_fork


def _grpc_has_threads() -> bool:
    """gRPC has no call that tells. This also finds the channels of other libraries."""
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread has just ended.
            if (thread / "comm").read_text().startswith(_THREAD_NAMES):
                return True
    return False


fork_guard = ForkGuard()
