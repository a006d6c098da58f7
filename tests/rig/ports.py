"""Ports that stay ours while a server restarts on them."""

import fcntl
import random
import socket

from .programs import CACHE

_held = []


def free_port():
    """Below the kernel's own range, and locked against the other test processes."""
    CACHE.mkdir(parents=True, exist_ok=True)
    if not _held:
        _held.append((CACHE / "ports.lock").open("w"))
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        try:
            fcntl.lockf(_held[0], fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        if port not in _held:
            _held.append(port)
            return port
