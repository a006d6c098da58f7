"""Notices at once when an engine dies, with no polling: the kernel closes a dead process's connections."""

from collections.abc import Callable
from contextlib import suppress

import anyio

from .engines.client import NotReady
from .probes import unreachable

_PAUSE = 0.25
# While a process dies, a new connection can still be accepted and then reset.
_QUICK_RETRIES = 3


async def detect_exit(host: str, port: int, refused: Callable[[NotReady], None], look: Callable[[], None]) -> None:
    """Keep an idle connection open. Servers close those by themselves too, so only a refusal is proof."""
    quick, was_refused = 0, False
    while True:
        started = anyio.current_time()
        try:
            async with await anyio.connect_tcp(host, port) as stream:
                if was_refused:
                    look()
                was_refused = False
                with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
                    async for _ in stream:
                        pass
        except OSError as error:
            if was_refused := (verdict := unreachable(error, host, port)).signal == "dead":
                refused(verdict)
        quick = quick + 1 if anyio.current_time() - started < _PAUSE else 0
        if quick == _QUICK_RETRIES and not was_refused:
            look()  # A proxy in front of a dead engine accepts, and closes.
        if was_refused or quick >= _QUICK_RETRIES:
            await anyio.sleep(_PAUSE)
