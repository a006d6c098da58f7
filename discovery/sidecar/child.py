"""An engine that the sidecar launches, and must not leave behind."""

import os
import signal
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import Process

from .._support.rpc import OWN_VARIABLES
from ..errors import InvalidInput

# Its input ends when the sidecar does, even by SIGKILL, and it then kills the engine's process group.
_GUARD = 'read -r _; kill -s KILL -- "-$0"'


class Child:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._told_to_stop = False

    async def wait(self) -> int:
        """Its exit status as a shell gives it, or 0 if our own SIGTERM ended it."""
        code = await self._process.wait()
        if self._told_to_stop and code == -signal.SIGTERM:
            return 0
        return code if code >= 0 else 128 - code

    async def stop(self, timeout: float) -> int:
        if self._process.returncode is None:
            self._told_to_stop = True
            self._signal(signal.SIGTERM)
            with anyio.move_on_after(timeout):
                await self._process.wait()
        self._signal(signal.SIGKILL)  # Also for whatever it leaves running.
        return await self.wait()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)


@asynccontextmanager
async def launch(command: Sequence[str], stop_timeout: float) -> AsyncIterator[Child]:
    """In a session of its own, so that Ctrl-C reaches only the sidecar, which drains first."""
    env = {name: value for name, value in os.environ.items() if name not in {"NOTIFY_SOCKET", *OWN_VARIABLES}}
    with anyio.CancelScope(shield=True):
        try:
            process = await anyio.open_process(
                command, stdin=subprocess.DEVNULL, stdout=None, stderr=None, env=env, start_new_session=True
            )
        except OSError as error:
            raise InvalidInput(f"{command[0]!r} can't be run: {error.strerror}") from None
        guard = await anyio.open_process(
            ["/bin/sh", "-c", _GUARD, str(process.pid)], stdout=subprocess.DEVNULL, start_new_session=True
        )
    child = Child(process)
    try:
        yield child
    finally:
        with anyio.CancelScope(shield=True):
            await child.stop(stop_timeout)
            guard.kill()
            await guard.aclose()
