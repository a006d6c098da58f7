"""Writers and readers that share no code with rollbook."""

import re

import pytest

from rollbook.watchers import watch
from tests.rig.processes import Process
from tests.rig.programs import ROOT, node_modules, python_with
from tests.rig.records import card, gone, instance, workers, write
from tests.rig.serving import served
from tests.rig.waiting import live_with

pytestmark = pytest.mark.interop


async def test_a_worker_written_by_etcd3_from_the_format_page_is_seen(cluster, etcd):
    python = python_with("etcd3-0.12.0", "etcd3==0.12.0", "protobuf<3.21", "setuptools")
    (program,) = re.findall(r"```python\n(import .*?etcd3.*?)```", (ROOT / "docs/format.md").read_text(), re.DOTALL)
    async with watch(etcd) as fleet:
        with Process(python, "-c", program.replace("2379", cluster.endpoints.rpartition(":")[2])):
            (found,) = (await live_with(fleet, 1)).workers.values()
            assert (found.name, found.url, found.taints) == (
                "prod.llama.generate/6baa",
                "http://worker-7:8000",
                {"zone=a"},
            )
        await live_with(fleet, 0)


async def test_a_node_client_follows_the_stream(cluster, etcd):
    await write(etcd, workers(range(1, 3001), fields={"user_data": "x" * 2000}))
    async with served(cluster.endpoints) as serving:
        with Process("node", "examples/watch.js", serving.grpc, "prod", env={"NODE_PATH": str(node_modules())}) as node:
            await node.says("LIVE 3000 workers, taints []")
            await write(etcd, card(1, taints=["blue"]) | gone(instance(2)))
            await node.says("LIVE 2999 workers, taints [blue]")
            cluster.kill()
            await node.says("STALE 2999 workers")
