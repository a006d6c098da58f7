"""Real llama-servers are restarted and stopped under streaming load, and no request fails."""

import os
import signal
from contextlib import ExitStack

import pytest

from rollbook.watchers import watch
from tests.rig.llama import Llama, chat
from tests.rig.processes import children, rollbook, run
from tests.rig.rollouts import losing_nothing, restart_all, routers
from tests.rig.waiting import live_with

pytestmark = [pytest.mark.interop, pytest.mark.timeout(240)]


@pytest.fixture
def sidecars(cluster, model):
    """By their engines' URLs. One engine has no metrics."""
    with ExitStack() as stack:
        yield {
            llama.url: stack.enter_context(
                rollbook("register", "--url", llama.url, "--", *llama.command, etcd=cluster.endpoints)
            )
            for llama in (Llama(model, "--metrics"), Llama(model), Llama(model, "--metrics"))
        }


async def test_a_rolling_restart_behind_three_kinds_of_router(cluster, etcd, sidecars):
    async with watch(etcd) as fleet, routers(cluster, etcd, "tiny") as addresses:
        await live_with(fleet, len(sidecars))
        async with losing_nothing(addresses, chat(150), clients=2):
            await restart_all(cluster, fleet, timeout=150)


async def test_a_sigterm_and_a_kill_after_a_drain_behind_traefik(cluster, etcd, sidecars):
    stopped, drained, _ = sidecars
    async with watch(etcd) as fleet:
        await live_with(fleet, len(sidecars))
        async with routers(cluster, etcd, "tiny", gateways=False) as addresses:
            async with losing_nothing(addresses, chat(150), clients=4):
                sidecars[stopped].signal(signal.SIGTERM)
                assert await sidecars[stopped].exits() == 0
            async with losing_nothing(addresses, chat(150), clients=4):
                await run("drain", drained, etcd=cluster.endpoints)
                os.kill(children(sidecars[drained].pid)[0], signal.SIGKILL)
                assert await sidecars[drained].exits() == 128 + signal.SIGKILL
