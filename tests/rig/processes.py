"""Child processes whose output can be waited on, and that never outlive their test."""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from .programs import BIN, ROOT
from .waiting import eventually


class Process:
    def __init__(self, *command, env=None, cwd=ROOT):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = Path(self._folder.name) / "out", Path(self._folder.name) / "err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | {"TMPDIR": self._folder.name} | (env or {}),
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self.pid, self.signal = self.popen.pid, self.popen.send_signal

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(self.popen.args, self.out[-3000:], self.err[-3000:], sep="\n")
        with suppress(OSError):
            self.popen.stdin.close()
        self._folder.cleanup()

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    def kill(self):
        if self.popen.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()

    def tell(self, line):
        self.popen.stdin.write(f"{line}\n".encode())
        self.popen.stdin.flush()

    async def says(self, text, timeout=60):
        """The rest of the first whole line that holds the text."""

        def line():
            exited = self.popen.poll() is not None
            lines = (self.out + self.err).splitlines(keepends=True)
            found = [each for each in lines if text in each and each.endswith("\n")]
            assert found or not exited, f"it exited without saying {text!r}"
            return found

        return (await eventually(line, timeout))[0].partition(text)[2].strip()

    async def exits(self, timeout=60):
        await eventually(lambda: self.popen.poll() is not None, timeout)
        return self.popen.returncode


def rollbook(*args, etcd=None, env=None):
    return Process(BIN / "rollbook", *args, env=({"ETCD_ENDPOINTS": etcd} if etcd else {}) | (env or {}))


class Result:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err

    @property
    def json(self):
        return json.loads(self.out)


async def finish(process, status=0):
    """Wait for the end, and insist on the status unless that is None."""
    with process:
        result = Result(await process.exits(), process.out, process.err)
        assert status in (None, result.status) and "Traceback" not in result.err, (result.status, result.err)
    return result


async def run(*args, etcd=None, env=None, status=0):
    return await finish(rollbook(*args, etcd=etcd, env=env), status)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def resident_mib(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def children(pid):
    """Oldest first."""
    return [int(each) for text in _of_each_thread(pid, "children") for each in text.split()]


def _of_each_thread(pid, file):
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has just ended.
            yield (task / file).read_text()


def cpu_seconds(pid):
    return sum(int(text.split()[0]) for text in _of_each_thread(pid, "schedstat")) / 1e9
