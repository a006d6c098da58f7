"""The sidecar's own liveness and readiness, for Kubernetes and systemd."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

import anyio
from aiohttp import web

from ..registrar.registration import Registration


def is_ready(workers: Sequence[Registration], expected: int) -> bool:
    """An etcd outage doesn't count, or it would take every pod out of service at once."""
    return len(workers) == expected and all(
        me.lifecycle.state == "ready" and not (me.mark and me.mark.cordoned) for me in workers
    )


def health_app(ready: Callable[[], bool]) -> web.Application:
    async def livez(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if ready() else web.Response(status=503, text="not ready\n")

    app = web.Application()
    app.add_routes([web.get("/livez", livez), web.get("/readyz", readyz)])
    return app


async def notify_systemd(ready: Callable[[], bool]) -> None:
    """For `Type=notify` and `WatchdogSec=`. Does nothing outside systemd."""
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
        notifier.setblocking(False)
        while True:
            with suppress(OSError):
                message = b"WATCHDOG=1\nREADY=1" if ready() else b"WATCHDOG=1"
                notifier.sendto(message, "\0" + path[1:] if path.startswith("@") else path)
            await anyio.sleep(1)
