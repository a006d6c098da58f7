"""Getting a file into a router: writing it, running the reload command, and putting the last good one back."""

import math
import time
from contextlib import suppress
from pathlib import Path

import anyio

from rollbook.discovery._support.shell import run_shell
from rollbook.discovery._support.timing import Timing
from rollbook.discovery.errors import RollbookError

from ..outputs.file import replace_file

# In least pauses. Each reload can leave a set of processes behind, until their streams end.
_LONGEST_PAUSE = 4


class Reloader:
    """The file is in doubt from before it is written until its command has succeeded.

    A hidden file beside it says so, for the next process if this one dies in between.
    """

    def __init__(self, path: Path, command: str | None, timing: Timing) -> None:
        self.path, self.command, self._timing = path, command, timing
        self.good = self.read()
        """What to put back. A file from before counts as good."""
        self._doubt = path.parent / f".{path.name}.reloading"
        self._pause, self._reloaded_at = timing.reload_pause, -math.inf
        self._refused, self._refused_until = b"", -math.inf

    def read(self) -> bytes | None:
        with suppress(OSError):
            return self.path.read_bytes() if self.path.is_file() else None
        return None

    def has(self, content: bytes) -> bool:
        return self.read() == content and not (self.command and self._doubt.exists())

    def refuse(self, content: bytes, cause: str) -> str:
        """The good file then stays for as long as a try takes, so that a router can restart from it."""
        self._refused, self._refused_until = content, time.monotonic() + self._timing.load_timeout
        return self._put_back(cause)

    def was_just_refused(self, content: bytes) -> bool:
        return time.monotonic() < self._refused_until and content == self._refused

    async def wait_for_turn(self) -> bool:
        """Whether it had to wait. The pause grows for as long as reloads follow each other closely."""
        since = time.monotonic() - self._reloaded_at
        if since >= 2 * self._pause:
            self._pause = self._timing.reload_pause
        if since >= self._pause:
            return False
        await anyio.sleep(self._pause - since)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE * self._timing.reload_pause)
        return True

    async def install(self, content: bytes) -> str:
        """Gives the reason if the reload failed. Raises if the file can't be written."""
        self._mark_doubt()
        if self.read() != content:
            replace_file(self.path, content)
        if not self.command:
            return ""
        failure = f"did not end within {self._timing.reload_timeout:g} s"
        with anyio.move_on_after(self._timing.reload_timeout):
            status = await run_shell(self.command, {"ROLLBOOK_FILE": str(self.path)})
            failure = f"exited with status {status}" if status else ""
        self._reloaded_at = time.monotonic()
        if failure:
            return self._put_back(f"the reload command {failure}")
        self._doubt.unlink(missing_ok=True)
        return ""

    def _mark_doubt(self) -> None:
        if self.command:
            with suppress(RollbookError):  # Writing the file itself tells why.
                replace_file(self._doubt, b"")

    def _put_back(self, cause: str) -> str:
        """Gives the whole story. With no good file yet, the new one stays, so that the router can start from it."""
        self._mark_doubt()
        if self.good is None:
            return f"{cause}; drains wait until a reload succeeds"
        replace_file(self.path, self.good)
        return f"{cause}; the last good {self.path} is back, and drains wait until a reload succeeds"
