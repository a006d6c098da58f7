"""The sidecar's own liveness and readiness, for Kubernetes and systemd."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from .listing import is_held
from .listings import Listings

if TYPE_CHECKING:
    from aiohttp import web


def is_ready(engines: Sequence[Listings], expected: int) -> bool:
    """An etcd outage doesn't count, or it would take every pod out of service at once."""
    return len(engines) == expected and all(
        me.lifecycle.state == "ready" and not is_held(me) for engine in engines for me in engine.registrations
    )


def has_started(engines: Sequence[Listings], expected: int) -> bool:
    """systemd kills a service that doesn't start in time. A cordon, a pause or another engine's crash is no cause."""
    states = {engine.state for engine in engines}
    return len(engines) == expected and "starting" not in states and bool(states & {"ready", "paused"})


def health_app(ready: Callable[[], bool]) -> "web.Application":
    from aiohttp import web  # A sidecar with no health address need not load the server.

    async def livez(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if ready() else web.Response(status=503, text="not ready\n")

    app = web.Application()
    app.add_routes([web.get("/livez", livez), web.get("/readyz", readyz)])
    return app


async def notify_systemd(started: Callable[[], bool]) -> None:
    """For `Type=notify` and `WatchdogSec=`. Does nothing outside systemd."""
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
        notifier.setblocking(False)
        while True:
            with suppress(OSError):
                message = b"WATCHDOG=1\nREADY=1" if started() else b"WATCHDOG=1"
                notifier.sendto(message, "\0" + path[1:] if path.startswith("@") else path)
            await anyio.sleep(1)
