"""What probes cost an idle vLLM on its default flags, as JSON. It must run where there is only loopback."""

import asyncio
import json

from tests.engines.servers import START_TIMEOUT, Vllm
from tests.rig.cluster import Cluster
from tests.rig.processes import Process, children, cpu_seconds, resident_mib, rollbook

SECONDS = 68  # It holds one forward pass.


def family_cpu(pid):
    return cpu_seconds(pid) + sum(map(family_cpu, children(pid)))


async def idle(process):
    """Percent of a core, and log lines a minute."""
    cpu, lines = family_cpu(process.pid), (process.out + process.err).count("\n")
    await asyncio.sleep(SECONDS)
    lines = (process.out + process.err).count("\n") - lines
    return (family_cpu(process.pid) - cpu) / SECONDS * 100, lines * 60 / SECONDS


async def main():
    engine = Vllm("vllm-0.36.0", False)
    with Cluster() as cluster, Process(*engine.command, env=engine.env) as process:
        with rollbook("register", "--url", engine.url, etcd=cluster.endpoints) as sidecar:
            await sidecar.says("is ready", START_TIMEOUT)
            await asyncio.sleep(12)
            (probed, lines), memory = await idle(process), resident_mib(sidecar.pid)
        alone, _ = await idle(process)
    print(json.dumps({"probed": probed, "alone": alone, "lines": lines, "memory": memory}))


asyncio.run(main())
