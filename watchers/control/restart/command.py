"""Running an operator's command for one worker."""

import os
import signal
import subprocess
from contextlib import suppress
from urllib.parse import urlsplit

import anyio

from rollbook.discovery.errors import RollbookError

from ...fleet.entries import Verdict

_STDERR = 2


async def run_for(command: str, verdict: Verdict) -> None:
    """What a worker says of itself reaches the shell only as variables. Output goes to our standard error."""
    group = verdict.lifecycle and verdict.lifecycle.group
    variables = {
        "ROLLBOOK_WORKER": verdict.name,
        "ROLLBOOK_WORKER_URL": verdict.url,
        "ROLLBOOK_WORKER_HOST": "",
        "ROLLBOOK_WORKER_RANK": str(group.rank) if group else "",
    }
    with suppress(ValueError):
        variables["ROLLBOOK_WORKER_HOST"] = urlsplit(verdict.url).hostname or ""
    environment = {**os.environ, **{name: value.replace("\0", "") for name, value in variables.items()}}
    process = await anyio.open_process(
        command, stdin=subprocess.DEVNULL, stdout=_STDERR, stderr=None, env=environment, start_new_session=True
    )
    try:
        status = await process.wait()
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    if status:
        raise RollbookError(f"the command exited with status {status} for {verdict.name}")
