"""`demo`. etcd, the leases and the gRPC calls are real; no engine stands behind the first workers' URLs."""

import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated

import anyio
from anyio.abc import Process
from typer import Option

from rollbook.discovery import Etcd, Membership, ModelCard, RuntimeConfig, register
from rollbook.watchers import Snapshot, Watch, connect_relay, cordon, watch
from rollbook.watchers.serve import serve

from ..output import say
from ..runner import command
from ..tables import describe_changes, print_snapshot
from ..tour.rollout import show_rollout
from .dev import private_etcd

ENDPOINT = "demo.llama.generate"
CARD = ModelCard(name="llama-3-8b", runtime_config=RuntimeConfig(max_num_seqs=256, total_kv_blocks=8192))


@command(endless=True)
async def demo(
    keep: Annotated[bool, Option("--keep", help="Leave the fleet and its page up afterwards.")] = False,
) -> None:
    """Show workers joining, a crash, the view over gRPC, a drain and a rolling restart. It ends by itself."""
    for variable in [name for name in os.environ if name.startswith(("ETCD_", "ROLLBOOK_TLS", "ROLLBOOK_KEY"))]:
        del os.environ[variable]  # They are meant for the user's own cluster.
    async with private_etcd() as etcd, watch(etcd) as fleet, AsyncExitStack() as fleet_life:
        say(f"A private etcd runs on {etcd.settings.addresses[0]}. The workers are made up; all else is real.")
        async with _step(
            fleet, "Three workers join, the third through a sidecar process.", lambda now: len(now.workers) == 3
        ):
            first = await fleet_life.enter_async_context(
                register(etcd, ENDPOINT, CARD, url="http://gpu-1:8000", id="a1")
            )
            await fleet_life.enter_async_context(
                register(etcd, ENDPOINT, CARD, url="http://gpu-2:8000", id="b2", taints={"zone=b"})
            )
            sidecar = await fleet_life.enter_async_context(_sidecar(etcd))
        async with _step(
            fleet, "One changes its taints, and loads an adapter.", lambda now: now.workers[first.name].adapters
        ):
            await first.update(taints={"zone=a", "canary"}, adapters={"sql-lora"})
        async with _step(
            fleet, "The sidecar is killed with SIGKILL. Its 2 s lease runs out.", lambda now: len(now.workers) == 2
        ):
            sidecar.kill()
        await _cordon_and_group(etcd, fleet_life, fleet)
        async with serve(etcd.settings, "127.0.0.1:0", "127.0.0.1:0") as serving:
            say()
            say(f"A client with no access to etcd gets the same view over gRPC, from {serving.grpc}.")
            say()
            async with connect_relay(serving.grpc) as relay, watch(relay) as relayed:
                print_snapshot(relayed.current)
            await show_rollout(etcd)
            if keep:
                say()
                say(f"The page is at http://{serving.http}/ until Ctrl-C. Try, in another terminal:")
                say(f"  rollbook uncordon b2 --etcd {etcd.settings.addresses[0]}")
                await anyio.sleep_forever()


async def _cordon_and_group(etcd: Etcd, life: AsyncExitStack, fleet: Watch) -> None:
    large = ModelCard(name="deepseek-v3", runtime_config=RuntimeConfig(max_num_seqs=64, total_kv_blocks=30_000))

    async with _step(fleet, "An operator cordons a worker.", lambda now: now.excluded):
        await cordon(etcd, "b2", reason="replacing a fan")
    async with _step(
        fleet, "A model on three nodes is not routable while one is missing.", lambda now: len(now.excluded) == 3
    ):
        for rank in (0, 1):
            place = Membership("nodes", rank, size=3)
            url = f"http://node-{rank}:8000"
            await life.enter_async_context(
                register(etcd, "demo.deepseek.generate", large, url=url, id=f"d{rank}", group=place)
            )


@asynccontextmanager
async def _step(fleet: Watch, title: str, done: Callable[[Snapshot], object]) -> AsyncIterator[None]:
    say()
    say(title)
    before, started = fleet.current, time.monotonic()
    yield
    after = await fleet.wait_for(done, timeout=20)
    for line in describe_changes(before, after.changes_since(before)):
        say(f"  {line}")
    say(f"  (seen by the watcher after {(time.monotonic() - started) * 1000:,.0f} ms)")


@asynccontextmanager
async def _sidecar(etcd: Etcd) -> AsyncIterator[Process]:
    flags = f"--url http://gpu-3:8000 --endpoint {ENDPOINT} --model {CARD.name} --id c3 --probe none --ttl 2"
    line = [sys.executable, "-m", "rollbook.cli", "register", *flags.split(), "--etcd", etcd.settings.addresses[0]]
    async with await anyio.open_process(line, stdout=None, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()
