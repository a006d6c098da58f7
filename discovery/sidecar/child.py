"""An engine that the sidecar launches, and must not leave behind."""

import os
import shutil
import signal
import subprocess
import threading
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

import anyio
from anyio.abc import Process

from .._support.open_files import INHERITED_LIMIT, file_limit
from .._support.rpc import OWN_VARIABLES
from ..errors import InvalidInput
from .config import WorkerSpec
from .processes import has_live_member, processes

# Its input ends when the sidecar does, even by SIGKILL, and it then kills the engine's process group.
_GUARD = 'read -r _; kill -s KILL -- "-$0"'
_WITH_FILE_LIMIT = 'ulimit -S -n "$0" && exec "$@"'
_SECRETS = "ETCD_AUTH_", "ROLLBOOK_TOKEN", "ROLLBOOK_CONTROL_TOKEN", "ROLLBOOK_TLS_", "ROLLBOOK_ENGINE_API_KEY"
_LONGEST_LINE = 1 << 16


class Child:
    """The leader of a process group of its own."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._told_to_stop = False

    @property
    def is_a_shell(self) -> bool:
        return any(each.pid == self._process.pid and each.name.endswith("sh") for each in processes())

    async def wait(self) -> int:
        """Its exit status as a shell gives it, or 0 if our own SIGTERM ended it."""
        code = await self._process.wait()
        if self._told_to_stop and code == -signal.SIGTERM:
            return 0
        return code if code >= 0 else 128 - code

    async def stop(self, timeout: float) -> int:
        """The leader stops its own workers in order: SGLang's scheduler crashes if it gets the signal too."""
        if self._process.returncode is None:
            self._told_to_stop = True
            with anyio.move_on_after(timeout):
                with suppress(ProcessLookupError):
                    os.kill(self._process.pid, signal.SIGTERM)
                await self._process.wait()
                self._signal_group(signal.SIGTERM)  # The leader may have been a shell, which passes nothing on.
                while await anyio.to_thread.run_sync(has_live_member, self._process.pid):
                    await anyio.sleep(0.05)
        self._signal_group(signal.SIGKILL)
        return await self.wait()

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)


def check_command(spec: WorkerSpec) -> None:
    if spec.command and not shutil.which(spec.command[0]):
        raise InvalidInput(f"{spec.command[0]!r} can't be run: there is no such program, or it is not executable")


def environment(spec: WorkerSpec) -> dict[str, str]:
    """Ours, without the secrets that are not the engine's own and that the user has not asked to pass on."""
    own_key = [] if spec.api_key_file else [spec.api_key_env]
    asked = {name + suffix for name in (*spec.pass_env, *own_key) for suffix in ("", "_FILE")}
    return {
        name: value
        for name, value in os.environ.items()
        if name in asked or not (name.startswith(_SECRETS) or name in {"NOTIFY_SOCKET", *OWN_VARIABLES})
    }


@asynccontextmanager
async def launch(spec: WorkerSpec, prefix: str = "") -> AsyncIterator[Child]:
    """In a session of its own, so that Ctrl-C reaches only the sidecar, which drains first.

    Each line of its output starts with the prefix, if there is one.
    """
    command, copiers = spec.command, list[threading.Thread]()
    if file_limit() != INHERITED_LIMIT:
        command = ["/bin/sh", "-c", _WITH_FILE_LIMIT, str(INHERITED_LIMIT), *command]
    with anyio.CancelScope(shield=True), ExitStack() as pipes:
        out, err = (_prefixing(prefix, stream, pipes, copiers) if prefix else None for stream in (1, 2))
        try:
            process = await anyio.open_process(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment(spec), start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise InvalidInput(f"{spec.command[0]!r} can't be run: {getattr(error, 'strerror', error)}") from None
        guard = await anyio.open_process(
            ["/bin/sh", "-c", _GUARD, str(process.pid)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"LC_ALL": "C"},
            start_new_session=True,
        )
    child = Child(process)
    try:
        yield child
    finally:
        with anyio.CancelScope(shield=True):
            await child.stop(spec.stop_timeout)
            guard.kill()
            await guard.aclose()
            for copier in copiers:
                await anyio.to_thread.run_sync(copier.join, 0.5)  # Its last words.


def _prefixing(prefix: str, stream: int, pipes: ExitStack, copiers: list[threading.Thread]) -> int:
    """A pipe to one of our streams. A thread empties it, so that a slow reader never holds up the event loop."""
    reader, writer = os.pipe()
    pipes.callback(os.close, writer)

    def copy() -> None:
        with open(reader, "rb") as lines:
            while line := lines.readline(_LONGEST_LINE):
                with suppress(OSError):
                    os.write(stream, prefix.encode() + line.removesuffix(b"\n") + b"\n")

    copiers.append(threading.Thread(target=copy, daemon=True))
    copiers[-1].start()
    return writer
