"""Two real vLLMs are restarted under streaming load, and no request fails."""

from contextlib import ExitStack

import pytest

from rollbook.watchers import watch
from tests.rig.llama import chat
from tests.rig.processes import rollbook
from tests.rig.rollouts import losing_nothing, restart_all, routers

from .servers import START_TIMEOUT, Vllm

pytestmark = [pytest.mark.engines, pytest.mark.timeout(3 * START_TIMEOUT)]


async def test_a_rolling_restart_behind_three_kinds_of_router(cluster, etcd):
    with ExitStack() as stack:
        for engine in Vllm("vllm-0.33.0", False), Vllm("vllm-0.36.0", False):
            arguments = "register", "--url", engine.url, "--", *engine.command
            stack.enter_context(rollbook(*arguments, etcd=cluster.endpoints, env=engine.env))
        async with watch(etcd) as fleet:
            await fleet.wait_for(lambda now: len(now.workers) == 2, START_TIMEOUT)
            async with routers(cluster, etcd, "smol") as addresses:
                async with losing_nothing(addresses, chat(3) | {"model": "smol"}, clients=1):
                    await restart_all(cluster, fleet, timeout=2 * START_TIMEOUT)
