"""Real routers of each kind in front of one model, and a rollout under their load."""

import sys
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress

import aiohttp

from rollbook.watchers import frontends

from .load import under_load
from .ports import free_port
from .processes import Process, rollbook
from .programs import conda
from .waiting import eventually, live_with


@asynccontextmanager
async def routers(cluster, etcd, model, gateways=True):
    """By name, where each takes requests: a Traefik with its default timing, and a gateway on etcd and on the relay."""
    grpc, http, web = (f"127.0.0.1:{free_port()}" for _ in range(3))
    flags = f"--entrypoints.web.address={web}", f"--providers.http.endpoint=http://{http}/feeds/traefik"
    offline = "--global.checknewversion=false", "--global.sendanonymoususage=false"
    programs = {
        "gateway on etcd": ("examples/gateway.py", {"ETCD_ENDPOINTS": cluster.endpoints}),
        "gateway on the relay": ("tests/programs/gateway_on_relay.py", {"ROLLBOOK_RELAY": grpc}),
    }
    addresses = {"Traefik": f"{web}/models/{model}"}

    async def are_routing():
        kinds = sorted(each.kind for each, _ in await frontends(etcd))
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"http://{addresses['Traefik']}/v1/models") as response:
                return response.ok and kinds == ["poller", *["pool", "pool"] * gateways, "serve"]
        return False

    with ExitStack() as stack:
        await stack.enter_context(rollbook("serve", "--grpc", grpc, "--http", http, etcd=cluster.endpoints)).says(http)
        stack.enter_context(Process(conda("traefik"), *flags, *offline))
        for name, (program, env) in programs.items() if gateways else ():
            gateway = stack.enter_context(Process(sys.executable, program, "--listen", "127.0.0.1:0", env=env))
            addresses[name] = await gateway.says("listening on")
        await eventually(are_routing, 60)
        yield addresses


@asynccontextmanager
async def losing_nothing(addresses, body, clients):
    """Each router has streams before, during and after the block, and none may fail."""
    async with AsyncExitStack() as stack:
        loads = {name: await stack.enter_async_context(under_load(at, body, clients)) for name, at in addresses.items()}
        for load in loads.values():
            await load.reaches(1)
        started = time.monotonic()
        yield
        took = time.monotonic() - started
        for load in loads.values():
            await load.reaches(1, times=clients + 1)
    print(f"{took:.0f} s; served:", {name: load.served.total() for name, load in loads.items()})
    assert {name: load.failed for name, load in loads.items() if load.failed} == {}


async def restart_all(cluster, fleet, timeout):
    before = fleet.current.workers
    with rollbook("restart", "--scope", "default", etcd=cluster.endpoints) as command:
        assert await command.exits(timeout) == 0 and command.out.count(": done") == len(before)
        print(command.out)
    after = (await live_with(fleet, len(before))).workers
    assert all(after[name].incarnation != worker.incarnation for name, worker in before.items())
    assert cluster.keys("v1/marks/") == []
