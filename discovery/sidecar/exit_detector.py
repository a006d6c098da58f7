"""Notices an engine's death sooner than a probe would: the kernel closes a dead process's connections."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from .._support.addresses import socket_address
from .engines.client import NotReady, unreachable
from .probes import Probe

PAUSE = 0.25
# While a process dies, a new connection can still be accepted and then reset.
_QUICK_RETRIES = 3


async def detect_exit(
    url: str, probe: Probe, refused: Callable[[NotReady], Awaitable[None]], look: Callable[[], None], pause: float
) -> None:
    """Servers close idle connections by themselves too, so only a refusal is proof.

    An engine that is known to bear it has an idle connection open all the time. Any other gets one that ends at once,
    after each `pause`, and never two at a time.
    """
    host, port = socket_address(url)
    quick, was_refused = 0, False
    while True:
        started, hold = anyio.current_time(), probe.bears_idle_connection
        try:
            if hold or not url.startswith("https"):  # A TLS server would log each of the short ones.
                async with await anyio.connect_tcp(host, port) as stream:
                    if was_refused:
                        look()
                    was_refused = False
                    with suppress(OSError, anyio.BrokenResourceError):
                        if not hold:
                            await stream.send_eof()
                        async for _ in stream:
                            pass
        except OSError as error:
            if was_refused := (verdict := unreachable(error, host, port)).signal == "dead":
                await refused(verdict)
        quick = quick + 1 if hold and anyio.current_time() - started < PAUSE else 0
        if quick == _QUICK_RETRIES and not was_refused:
            look()  # A proxy in front of a dead engine accepts, and closes.
        if was_refused or not hold or quick >= _QUICK_RETRIES:
            await anyio.sleep(pause)
