"""Looking at other processes, in Linux's `/proc`. Elsewhere none is seen."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    group: int


def processes() -> Iterator[Process]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            head, _, tail = stat.read_text(errors="replace").rpartition(")")
            (pid, _, name), (state, parent, group, *_) = head.partition(" ("), tail.split()
            yield Process(int(pid), name, state, int(parent), int(group))


def open_files(pid: int) -> Iterator[str]:
    """A socket reads as `socket:[INODE]`."""
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{name}")


def settings_of(pid: int) -> tuple[list[str], dict[str, str]] | None:
    """Its arguments, and the environment that it started with."""
    with suppress(OSError):
        arguments, variables = (
            os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()) for name in ("cmdline", "environ")
        )
        return arguments.split("\0"), dict(each.partition("=")[::2] for each in variables.split("\0"))
    return None


def has_live_member(group: int) -> bool:
    """A signal of 0 would find zombies too, which nobody reaps where the sidecar is a container's first process."""
    return any(each.group == group and each.state != "Z" for each in processes())


def is_computing(pid: int) -> bool:
    """Whether, of a server's processes, one keeps running and none is stopped. Takes a moment."""
    running = None
    for _ in range(3):
        table = list(processes())
        by_pid, family = {each.pid: each for each in table}, {pid}
        if (server := by_pid.get(pid)) and (parent := by_pid.get(server.parent)) and parent.group == server.group:
            family.add(parent.pid)  # vLLM's Rust frontend is a sibling of the core.
        while more := {each.pid for each in table if each.parent in family} - family:
            family |= more
        states = {each.pid: each.state for each in table if each.pid in family and each.pid != os.getpid()}
        now = {member for member, state in states.items() if state == "R"}
        running = now if running is None else running & now
        if not running or "T" in states.values():
            return False
        time.sleep(0.02)
    return True
