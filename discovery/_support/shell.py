"""Running a command that an operator gave."""

import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress

import anyio

_STDERR = 2


async def run_shell(command: str, variables: Mapping[str, str]) -> int:
    """Gives its exit status. Its output goes to our standard error. If this is cancelled, its group gets SIGTERM."""
    environment = {**os.environ, **{name: value.replace("\0", "") for name, value in variables.items()}}
    process = await anyio.open_process(
        command, stdin=subprocess.DEVNULL, stdout=_STDERR, stderr=None, env=environment, start_new_session=True
    )
    try:
        return await process.wait()
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
