"""The process that sends a rank's heartbeats for as long as that rank runs. It uses only the standard library.

Its arguments are the rank's process id and the interval. Its input is a Unix socket, over which it is handed the
sockets to beat on. It ends when that closes.
"""

import socket
import sys
import time
from contextlib import suppress

BEAT = b"."


def is_stopped(pid: int) -> bool:
    """By a signal or a debugger. What freezes a whole container or host freezes this process too."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    return False


def beat(line: socket.socket) -> bool:
    """Whether the line is still open."""
    try:
        with suppress(BlockingIOError):
            line.send(BEAT, socket.MSG_DONTWAIT)
    except OSError:
        line.close()
        return False
    return True


def main(pid: int, interval: float) -> None:
    handover, lines, due = socket.socket(fileno=0), list[socket.socket](), 0.0
    while True:
        if (left := due - time.monotonic()) <= 0:
            due = time.monotonic() + interval
            lines = lines if is_stopped(pid) else list(filter(beat, lines))
            continue
        handover.settimeout(left)
        with suppress(TimeoutError):
            data, descriptors, _, _ = socket.recv_fds(handover, 1, 1)
            if not data:
                return
            lines += (socket.socket(fileno=each) for each in descriptors)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
