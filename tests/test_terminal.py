"""The command line in a narrow terminal, in pipes, and in a shell's completion."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook.cli import layout
from rollbook.cli.commands.events import _moment
from rollbook.cli.main import COMMANDS
from rollbook.discovery import UnknownWorker
from rollbook.watchers import watch
from rollbook.watchers.fleet.lookup import find
from tests.rig.processes import Process, finish, run
from tests.rig.programs import BIN
from tests.rig.records import card, instance, joined, lifecycle, manifest, mark, name, worker, workers, write
from tests.rig.waiting import becomes, eventually, live_with

slow = pytest.mark.slow
BLIND = "register", "--url", "http://worker-1:8000", "--model", "m", "--probe", "none"
CELL = st.lists(st.text("ab模", min_size=1, max_size=15), max_size=12).map(" ".join)


@given(
    st.lists(
        st.tuples(st.text("ab", min_size=1, max_size=45), st.text("ab", max_size=50), CELL), min_size=1, max_size=3
    )
)
def test_a_table_fits_and_loses_no_word(rows):
    lines = list(layout.table(("NAME", "URL", "REASON"), rows, 80, lambda cell, _: cell))
    assert max(map(layout.width_of, lines)) <= 80
    assert {word for row in rows for cell in row for word in cell.split()} <= set(re.split("[ ;\n]", "\n".join(lines)))


def test_a_time_of_day_is_the_latest_or_the_first_after_the_start():
    assert 0 <= time.time() - _moment("--since", "3:00") <= 25 * 3600
    assert _moment("--until", "00:10", _moment("--since", "2026-06-01 23:50")) == _moment("", "2026-06-02 00:10")


def test_one_long_name_folds_only_its_own_row():
    rows = [("a" * 75, "down", "b"), ("llama", "c" * 60, "d"), ("qwen", "ready", "e")]
    lines = list(layout.table(("MODEL", "STATE", "NOTES"), rows, 80, lambda cell, _: cell))
    assert lines[0] == "MODEL  STATE  NOTES" and lines[-1] == "qwen   ready  e" and "  state: down; notes: b" in lines


@slow
async def test_completion_is_for_the_shell_that_is_named():
    assert (await run("--show-completion", "zsh")).out.startswith("#compdef")
    assert "not supported" in (await run("--show-completion", "tcsh", status=1)).err


@pytest.mark.parametrize(
    "stored, given",
    [
        ("http://node-7:8000", "http://node-7:8000/v1/"),
        ("http://Node-7:8000/v1", "NODE-7.:8000"),
        ("https://node-7", "https://node-7:443/"),
        ("http://node-7:80", "node-7"),
        ("http://127.0.0.1:8000", "http://0.0.0.0:8000"),
        ("http://localhost:8000", "127.0.0.1:8000"),
        ("http://[fd00::A]:8000", "[fd00::a]:8000/v1"),
    ],
)
def test_a_url_is_found_in_any_spelling(stored, given):
    fleet = joined(card(1) | instance(1, transport={"http": stored}) | worker(2))
    assert find(fleet, given).name == name(1)
    for other in ("http://node-7:8001", "https://node-7:8000", "http://127.0.0.2:8000", "http://node-7:8000/a", ""):
        with pytest.raises(UnknownWorker):
            find(fleet, other)


@slow
async def test_a_url_of_this_host_is_found_as_register_stored_it(cluster, etcd):
    await write(etcd, card(1) | instance(1, transport={"http": "http://[::1]:8000"}))
    for arguments in (["explain"], ["cordon", "--yes"], ["uncordon"]):
        assert name(1) in (await run(*arguments, "http://[::]:8000/v1", etcd=cluster.endpoints)).out


@slow
async def test_all_fits_80_columns_and_wide_has_labels(cluster, etcd):
    long, model = 0x1737E78B465AD0CD, "meta-llama/Llama-3.3-70B-Instruct"
    records = workers([long, long + 1], model=model, taints=[f"taint-{n}" for n in range(9)])
    records |= lifecycle(long, labels={"rack": "r1"}) | mark(long + 1, cordoned=True, reason="a fan is loud; " * 9)
    await write(etcd, records | manifest(model, min_ready=2))
    for arguments in (["ls"], ["models"], ["explain", f"{long + 1:x}"], ["marks", "ls"], ["doctor"]):
        out = (await run(*arguments, etcd=cluster.endpoints, env={"COLUMNS": "80"}, status=None)).out
        assert 0 < max(map(len, out.splitlines())) <= 80, out
    row = (await run("ls", "--wide", etcd=cluster.endpoints, env={"COLUMNS": "80"})).out.splitlines()[1]
    assert name(long) in row and "rack=r1" in row and "taint-8" in row


@slow
@pytest.mark.parametrize("command", ["", "ls", "explain", "register", "taint add", "marks clear", "weight", "events"])
async def test_the_help_is_plain(command):
    out = (await run(*command.split(), "--help", env={"COLUMNS": "80"})).out
    assert not re.search(r"\[\[|\{[A-Z]|<[a-z]", out) and max(map(len, out.splitlines())) <= 80, out
    assert command or ("Look:" in out and all(f"\n  {each} " in out for each in COMMANDS))


@slow
@pytest.mark.parametrize("typed, offered", [("ev", "events"), ("models --ch", "--check"), ("marks pr", "prune")])
async def test_bash_completes(typed, offered):
    script = f"""eval "$(_ROLLBOOK_COMPLETE=source_bash rollbook)"
        COMP_WORDS=(rollbook {typed}) COMP_CWORD={len(typed.split())}
        _rollbook_completion rollbook && echo "${{COMPREPLY[@]}}" """
    assert (await finish(Process("bash", "-c", script, env={"PATH": f"{BIN}:{os.defpath}"}))).out.split() == [offered]


def in_shell(cluster, script, *arguments):
    env = {"ETCD_ENDPOINTS": cluster.endpoints, "PATH": f"{BIN}:{os.defpath}"}
    return Process("bash", "-o", "pipefail", "-c", script, "bash", *arguments, env=env)


@slow
async def test_a_closed_or_full_output(cluster):
    assert "0 routable" in (await finish(in_shell(cluster, "rollbook watch | head -1"))).out
    for script in ("rollbook ls >/dev/full", "rollbook --help >/dev/full"):
        assert (await finish(in_shell(cluster, script), status=1)).err.startswith("rollbook: the output can't be")
    await finish(in_shell(cluster, 'rollbook "$@" -- sh -c "echo a; exit 7" >&- 2>&- <&-', *BLIND), status=7)


@contextmanager
def into_a_full_pipe(cluster, *arguments):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    process = subprocess.Popen(
        [BIN / "rollbook", *arguments, "--etcd", cluster.endpoints], stdout=writer, stderr=writer
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        os.close(reader)
        os.close(writer)


@slow
async def test_a_blocked_pipe_keeps_no_signal_out_and_costs_no_worker(cluster, etcd):
    with into_a_full_pipe(cluster, "watch") as process:
        await eventually(lambda: "pipe_write" in Path(f"/proc/{process.pid}/wchan").read_text())
        process.send_signal(signal.SIGTERM)
        await eventually(lambda: process.poll() == 0)
    async with watch(etcd) as fleet:
        with into_a_full_pipe(cluster, *BLIND) as process:
            await becomes(fleet, "ready", lambda each: each.lifecycle.since)
            process.send_signal(signal.SIGTERM)
            await live_with(fleet, 0)
            await eventually(lambda: process.poll() == 0)


@slow
async def test_text_that_is_not_utf8_is_refused_or_escaped(cluster, etcd):
    for arguments in (["restart", "1", "--reason"], ["events", "--model"], ["ls", "-w"]):
        assert "not valid UTF-8" in (await run(*arguments, "a\udcff", etcd=cluster.endpoints, status=2)).err
    await write(etcd, worker(1) | mark(1, cordoned=True, reason="lüfter"))
    assert r"l\xfcfter" in (await run("ls", etcd=cluster.endpoints, env={"PYTHONIOENCODING": "ascii"})).out


@slow
@pytest.mark.parametrize("command", ["ls", "models", "wait --min 0", "frontends", "marks ls"])
async def test_reading_needs_nothing_of_posix(cluster, command):
    program = """
import asyncio, select, signal, sys
for name in "SIGHUP", "SIGPIPE", "SIGKILL":
    delattr(signal, name)
del asyncio.SelectorEventLoop.add_signal_handler, select.poll
sys.modules.update(fcntl=None, resource=None)
from rollbook.cli.main import main
main()"""
    assert (await finish(Process(sys.executable, "-c", program, *command.split(), "--etcd", cluster.endpoints))).out
