"""Frames over one TLS socket.

A frame is one byte for its kind, four for its payload's length, and the payload. Each is written by itself, and so
starts a TLS record. A read gives one record.
"""

import ssl
import struct
from collections import deque
from collections.abc import Callable
from io import BytesIO

from .poller import Poller

MAX_PAYLOAD_BYTES = 64 << 20

_HEADER = struct.Struct("!cI")
_HEADER_BYTES = _HEADER.size
# The most that a TLS record holds. With room for it all, TLS keeps nothing back that the selector can't see.
_RECORD_BYTES = 16 << 10
_RECORDS_PER_TURN = 64
# As by Ctrl-C in a blocking caller. Bytes may have been lost or repeated, so the stream must not go on.
_INTERRUPTED = "lost its connection, since an exception struck in the middle of a message"


def frame(kind: bytes, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload


class FrameStream:
    """Writes each frame whole and in order, and never waits: what the socket has no room for goes out later.

    Frames may be written before there is a socket. `on_end` is called once, with how the stream ended. Everything
    here runs under the poller's lock.
    """

    def __init__(self, poller: Poller, on_frame: Callable[[bytes, bytes], None], on_end: Callable[[str], None]) -> None:
        self._poller, self._on_frame, self._on_end = poller, on_frame, on_end
        self._socket: ssl.SSLSocket | None = None
        self._outbox = deque[bytes | memoryview]()
        self._kind, self._payload, self._lacking = b"", BytesIO(), 0  # The frame that is arriving.
        self._wants_room = False

    def open(self, sock: ssl.SSLSocket) -> None:
        self._socket = sock
        self._poller.watch(sock, self._read, None)
        self._flush()

    def write(self, data: bytes) -> None:
        self._outbox.append(data)
        if len(self._outbox) == 1:
            self._flush()

    def end(self, how: str = "has died, or lost its connection") -> None:
        if sock := self._socket:
            self._socket = None
            self._outbox.clear()
            self._poller.forget(sock)
            sock.close()
            self._on_end(how)

    def _flush(self) -> None:
        if not (sock := self._socket):
            return
        outbox = self._outbox
        try:
            while outbox:
                if (sent := sock.send(outbox[0])) < len(outbox[0]):
                    outbox[0] = memoryview(outbox[0])[sent:]
                else:
                    outbox.popleft()
        except ssl.SSLWantWriteError:
            pass
        except BaseException as error:
            if not (isinstance(error, OSError) and error.errno):  # An alarm's handler may raise a `TimeoutError`.
                self.end(_INTERRUPTED)
                raise
            outbox.clear()  # Reading finds the break too, and first gets all that came before it.
        if bool(outbox) != self._wants_room:
            self._wants_room = bool(outbox)
            self._poller.watch(sock, self._read, self._flush if outbox else None)

    def _read(self) -> None:
        try:
            for _ in range(_RECORDS_PER_TURN):
                if not (self._socket and (record := self._socket.read(_RECORD_BYTES))):
                    self.end()
                    return
                self._deliver(record)
                if len(record) < _RECORD_BYTES:
                    return
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError:
            self.end()
        except (ValueError, struct.error):
            self.end(f"sent a frame that is malformed, or has more than {MAX_PAYLOAD_BYTES:,} bytes")
        except BaseException:
            self.end(_INTERRUPTED)
            raise

    def _deliver(self, record: bytes) -> None:
        if not self._lacking:
            self._kind, self._lacking = _HEADER.unpack_from(record)
            if self._lacking > MAX_PAYLOAD_BYTES:
                raise ValueError("the frame is too long")
            # Filled in place and given out with no copy. Joining parts would take twice the memory, and page faults.
            self._payload, record = BytesIO(bytes(self._lacking)), record[_HEADER_BYTES:]
        self._lacking -= self._payload.write(record)
        if self._lacking < 0:
            raise ValueError("the frame is longer than it says")
        if not self._lacking:
            with self._payload as payload:
                self._on_frame(self._kind, payload.getvalue())
