"""Serving a rank's sockets on whichever thread is waiting for them anyway."""

import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from selectors import EVENT_READ, EVENT_WRITE

from .poller import Poller, Predicate
from .sockets import not_inherited

# While a blocking caller is at the sockets, the event loop looks at them only this often.
_LOOP_PAUSE = 0.005
_LONGEST_POLL = 3600.0


class SharedPoller(Poller):
    """A poller that blocking callers take over, so that their messages cross no other thread.

    One thread in `block_until` serves the sockets, and any others sleep meanwhile. While there is none, the event
    loop serves them, so a rank that is computing still finishes its writes and passes on the news of a loss.
    """

    def __init__(self) -> None:
        super().__init__()
        self._selector = selectors.DefaultSelector()
        self._is_taken = self._is_closed = False  # Taken: a blocking caller is in `select`.
        self._changed, self._sleepers = threading.Condition(self.lock), 0
        self._wakeup, self._waker = map(not_inherited, socket.socketpair())
        self._wakeup.setblocking(False)
        self._waker.setblocking(False)
        self.watch(self._wakeup, self._clear_wakeup, None)
        self._listen()

    def watch(self, sock: socket.socket, read: Callable[[], None], write: Callable[[], None] | None) -> None:
        change = self._selector.modify if sock.fileno() in self._selector.get_map() else self._selector.register
        change(sock, EVENT_READ | EVENT_WRITE if write else EVENT_READ, (read, write))

    def forget(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)

    def notify(self) -> None:
        if self._is_taken:
            with suppress(BlockingIOError):
                self._waker.send(b"!")
        if self._sleepers:
            self._changed.notify_all()
        if self._tasks:
            self._loop.call_soon_threadsafe(self._wake_tasks)

    def block_until(self, predicate: Predicate, timeout: float) -> None:
        """As `until`, for a thread that holds the lock once. Even with no time to wait, it looks at the sockets."""
        deadline = time.monotonic() + timeout
        while not (predicate() or self._is_closed):
            (self._sleep if self._is_taken else self._poll)(min(timeout, _LONGEST_POLL))
            if (timeout := deadline - time.monotonic()) <= 0:
                return

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            self.notify()
            while self._is_taken:
                self._sleep(_LOOP_PAUSE)
            self._loop.remove_reader(self._selector.fileno())
            for each in (self._selector, self._wakeup, self._waker):
                each.close()
        super().close()

    def _poll(self, timeout: float) -> None:
        ready = []
        try:
            self._is_taken = True
            self.lock.release()
            ready = self._selector.select(timeout)
        finally:
            self._is_taken = False  # First, since Ctrl-C can strike at any call.
            self.lock.acquire()
            self._serve(ready)

    def _sleep(self, timeout: float) -> None:
        self._sleepers += 1
        try:
            self._changed.wait(timeout)
        finally:
            self._sleepers -= 1

    def _listen(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._selector.fileno(), self._serve_on_the_loop)

    def _serve_on_the_loop(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                if not self._is_taken:
                    self._serve(self._selector.select(0))
                    return
            finally:
                self.lock.release()
        self._loop.remove_reader(self._selector.fileno())
        self._loop.call_later(_LOOP_PAUSE, self._listen)

    def _serve(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        try:
            for key, events in ready:
                read, write = key.data
                if events & EVENT_READ:
                    read()
                if events & EVENT_WRITE and write:
                    write()
        finally:
            self.notify()

    def _clear_wakeup(self) -> None:
        with suppress(OSError):
            self._wakeup.recv(4096)
