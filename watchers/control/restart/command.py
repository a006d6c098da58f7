"""Running an operator's command for one worker."""

from contextlib import suppress
from urllib.parse import urlsplit

from rollbook.discovery._support.shell import run_shell
from rollbook.discovery.errors import RollbookError

from ...fleet.entries import Verdict


async def run_for(command: str, verdict: Verdict) -> None:
    """What a worker says of itself reaches the shell only as variables."""
    group = verdict.lifecycle and verdict.lifecycle.group
    variables = {
        "ROLLBOOK_WORKER": verdict.name,
        "ROLLBOOK_WORKER_URL": verdict.url,
        "ROLLBOOK_WORKER_HOST": "",
        "ROLLBOOK_WORKER_RANK": str(group.rank) if group else "",
    }
    with suppress(ValueError):
        variables["ROLLBOOK_WORKER_HOST"] = urlsplit(verdict.url).hostname or ""
    if status := await run_shell(command, variables):
        raise RollbookError(f"the command exited with status {status} for {verdict.name}")
