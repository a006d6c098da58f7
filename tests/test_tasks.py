"""No error is dropped when tasks fail together."""

import sys
from functools import partial

import anyio
import pytest

from rollbook.discovery import InvalidInput, Unreachable
from rollbook.discovery._support.pacer import Pacer
from rollbook.discovery._support.tasks import gather, task_group
from tests.rig.processes import Process, finish


async def fail_with(*errors):
    async def fail(error):
        raise error

    await gather(partial(fail, error) for error in errors)


async def test_two_of_a_programs_own_errors_arrive_as_a_group():
    errors = ValueError("first"), ValueError("second")
    with pytest.raises(ExceptionGroup) as raised:
        await fail_with(*errors)
    assert raised.value.exceptions == errors


async def test_our_errors_of_one_kind_arrive_bare_and_tell_each_cause_once():
    with pytest.raises(Unreachable, match=r"^etcd is away$"):
        await fail_with(Unreachable("etcd is away"), Unreachable("etcd is away"))
    with pytest.raises(Unreachable, match=r"^first; second$"):
        await fail_with(Unreachable("first"), Unreachable("second"), Unreachable("first"))
    with pytest.raises(ExceptionGroup):
        await fail_with(Unreachable("first"), InvalidInput("second"))


COMMAND = """
from rollbook.cli.runner import command
from rollbook.discovery import InvalidInput, Unreachable
from tests.test_tasks import fail_with

command()(fail_with)(InvalidInput("first"), InvalidInput("second"), Unreachable("third"))
"""


async def test_a_command_tells_each_error():
    result = await finish(Process(sys.executable, "-c", COMMAND), status=2)
    assert result.err == "rollbook: first\nrollbook: second\nrollbook: third\n"


async def test_writes_and_probes_wait_for_renewals():
    async def write():
        async with pacer.writing():
            done.append("write")

    async def probe():
        await pacer.give_way()
        done.append("probe")

    pacer, done = Pacer(), []
    async with task_group() as tasks:
        with pacer.renewing():
            tasks.start_soon(probe)
            tasks.start_soon(write)
            await anyio.wait_all_tasks_blocked()
            assert done == []
    assert done == ["write", "probe"]
