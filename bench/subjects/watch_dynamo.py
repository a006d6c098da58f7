"""Dynamo's joined watch. Each wait opens a watch of its own, which ends with it."""

import asyncio
import sys

from dynamo._core import DistributedRuntime
from protocol import report, requests


async def main(size):
    report("started")
    runtime = DistributedRuntime(asyncio.get_running_loop(), "etcd", "tcp", event_plane="zmq")
    client = await runtime.endpoint("bench.backend.generate").client()
    await client.wait_for_instances_by_runtime_data("engine", "vllm", size, 60)
    report("synced")
    async for marker in requests():
        seen = client.wait_for_instances_by_runtime_data("engine", marker, 1, 120)
        await asyncio.sleep(0.2 + size / 1500)  # Until the new watch has its list.
        report("armed")
        await seen
        report("seen")


asyncio.run(main(int(sys.argv[1])))
