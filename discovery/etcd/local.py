"""A private etcd on loopback, for demos, development and tests."""

import asyncio
import os
import platform
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import RollbookError

ARCH_VARIABLE = "ETCD_UNSUPPORTED_ARCH"
"""etcd 3.4 starts on arm64 only if this names the architecture."""


def find_etcd(announce: Callable[[str], None]) -> str:
    """`ROLLBOOK_ETCD_BINARY`, else the one on PATH, else conda-forge's build."""
    return os.environ.get("ROLLBOOK_ETCD_BINARY") or shutil.which("etcd") or conda_program("etcd", "etcd", announce)


def conda_program(spec: str, program: str, announce: Callable[[str], None]) -> str:
    """The path of a conda-forge package's program, fetched once into the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollbook"
    if not (cache / program).exists():
        announce(f"fetching {program} from conda-forge into {cache}")
        cache.mkdir(parents=True, exist_ok=True)
        # Packages can't be moved once installed, so a link marks the finished one.
        prefix = Path(tempfile.mkdtemp(prefix=f".{program}-", dir=cache))
        try:
            with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop.
                thread.submit(asyncio.run, _install(spec, prefix)).result()
        except BaseException:
            shutil.rmtree(prefix, ignore_errors=True)
            raise
        with suppress(FileExistsError):
            (cache / program).symlink_to(prefix)
    return str(cache / program / "bin" / program)


async def _install(spec: str, prefix: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise RollbookError(
            f"{spec} is not on PATH; install it, or let rollbook fetch it: pip install py-rattler"
        ) from None
    try:
        packages = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(packages, prefix, show_progress=False)
    except Exception as error:  # rattler's errors share no base.
        raise RollbookError(f"{spec} could not be fetched from conda-forge: {error}") from None


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def start_etcd(binary: str, flags: Sequence[str], log_file: Path) -> "subprocess.Popen[bytes]":
    # etcd reads `ETCD_*` as flags, and the ones set here are meant for clients.
    env = {name: value for name, value in os.environ.items() if name == ARCH_VARIABLE or not name.startswith("ETCD_")}
    if platform.machine() in ("aarch64", "arm64"):
        env.setdefault(ARCH_VARIABLE, "arm64")
    with log_file.open("ab") as output:
        try:
            return subprocess.Popen([binary, *flags], env=env, stdout=output, stderr=output)
        except OSError as error:
            raise RollbookError(f"etcd could not be started from {binary}: {error.strerror}") from None


class LocalEtcd(NamedTuple):
    address: str
    process: "subprocess.Popen[bytes]"
    log_file: Path

    def last_words(self) -> str:
        return self.log_file.read_text(errors="replace").strip().rpartition("\n")[2]


@contextmanager
def local_etcd(binary: str, port: int = 0, data_dir: Path | None = None) -> Iterator[LocalEtcd]:
    """Run a one-member etcd for the block. It is ready a moment after it starts."""
    client_port, peer_port = free_ports(2)
    if port:
        try:
            socket.create_server(("127.0.0.1", client_port := port)).close()
        except OSError as error:
            raise RollbookError(f"port {port} can't be used: {os.strerror(error.errno or 0)}") from None
    client = f"http://127.0.0.1:{client_port}"
    with tempfile.TemporaryDirectory(prefix="rollbook-etcd-") as scratch:
        flags = [
            f"--data-dir={data_dir or Path(scratch) / 'data'}",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
            "--auto-compaction-retention=1h",
        ]
        with start_etcd(binary, flags, log_file := Path(scratch) / "log") as process:
            try:
                yield LocalEtcd(f"127.0.0.1:{client_port}", process, log_file)
            finally:
                process.kill()  # A graceful stop waits for watchers, and etcd's log is already on disk.
