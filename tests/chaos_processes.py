"""The chaos run's long-lived processes. Each runs by itself, so that its memory tells of it alone."""

import statistics
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import anyio
import grpc

from tests.rig.processes import Process, resident_mib, rollbook
from tests.rig.standins import Vllm
from tests.test_serve import CONTROL, Client

PROCESSES, POOLS = 3, 2
SIDECARS_ENDPOINT = "side.llama.generate"
SAMPLE_SECONDS = 2
MOST_DRIFT_MIB = 2.0


class Processes(NamedTuple):
    by_name: dict
    client: Client
    """Of `serve`."""
    engine_url: str

    async def keep_measuring(self, report):
        while True:
            report.resident_mib.setdefault("the run, unjudged", []).append(resident_mib())
            for name, process in self.by_name.items():
                if process.popen.poll() is not None:
                    report.ended.append(f"{name} ended: {process.err[-2000:]}")
                    return
                report.resident_mib.setdefault(name, []).append(resident_mib(process.pid))
            await anyio.sleep(SAMPLE_SECONDS)


@asynccontextmanager
async def started(for_serve, for_sidecar, for_pools):
    """Each reaches etcd by its own addresses."""
    async with AsyncExitStack() as stack:

        def program(name, *arguments, etcd):
            env = {"ETCD_ENDPOINTS": etcd, "ROLLBOOK_CONTROL_TOKEN": CONTROL}
            return stack.enter_context(Process(sys.executable, f"tests/programs/{name}.py", *arguments, env=env))

        engine = await stack.enter_async_context(Vllm().listening())
        flags = f"--url={engine.url}", f"--endpoint={SIDECARS_ENDPOINT}", "--ttl=5"
        sidecar = stack.enter_context(rollbook("register", *flags, etcd=for_sidecar))
        serve = program("serve_with_short_log", "serve", "--grpc=127.0.0.1:0", etcd=for_serve)
        address = await serve.says("gRPC on")
        pools = program("busy_pools", address, etcd=for_pools)
        await pools.says("routing")
        client = Client(None, await stack.enter_async_context(grpc.aio.insecure_channel(address)), None)
        yield Processes({"serve": serve, "sidecar": sidecar, "pools": pools}, client, engine.url)


def drift(samples):
    """From the median of the middle third to that of the last. The first is for caches and the heap to fill."""
    third = len(samples) // 3
    return statistics.median(samples[-third:]) - statistics.median(samples[third:-third]) if third else 0


def describe(name, samples):
    shown = (samples[round(step * (len(samples) - 1) / 10)] for step in range(11))
    return f"{name:>17}: {' '.join(f'{each:6.1f}' for each in shown)} MiB; drift {drift(samples):+.1f}"
