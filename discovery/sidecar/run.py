"""A sidecar from start to end: register, launch, follow, drain, stop, revoke."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial

import anyio

from .._support.addresses import reachable_url
from .._support.latest import Latest
from .._support.tasks import background, gather
from .._support.telemetry import log
from ..errors import InvalidInput
from ..etcd import Etcd
from ..registrar.registration import Registration, register
from .child import Child, launch
from .config import WorkerSpec
from .engines.client import NotReady
from .exit_detector import detect_exit
from .lifecycle import Standing
from .monitor import SETTLE, Monitor
from .probes import TcpProbe, open_probe, socket_address

DRAIN_TIMEOUT = 30.0
# For a launched engine that doesn't count its requests. Most finish them by themselves on SIGTERM.
BLIND_DRAIN = 2.0


async def run_sidecar(
    etcd: Etcd,
    specs: Sequence[WorkerSpec],
    stops: Latest[int],
    registered: Callable[[Registration], None] = lambda _: None,
) -> int:
    """Run until `stops` is above 0, or a launched engine ends. At 2, draining is cut short.

    Returns the exit status to pass on.
    """
    statuses = []

    async def run(spec: WorkerSpec) -> None:
        statuses.append(await _run_worker(etcd, spec, stops, registered))
        stops.set(max(1, stops.value))

    await gather(partial(run, spec) for spec in specs)
    return next(filter(None, statuses), 0)


async def _run_worker(
    etcd: Etcd, spec: WorkerSpec, stops: Latest[int], registered: Callable[[Registration], None]
) -> int:
    given = _root_of(spec.url)
    url = given if spec.advertise else await reachable_url(given, etcd.settings.addresses)
    if spec.advertise and await reachable_url(spec.advertise, etcd.settings.addresses) != spec.advertise:
        raise InvalidInput(f"other hosts can't call {spec.advertise}, and etcd is on another host")
    probed = spec.probe_kind != "none"
    status = 0
    first = Standing() if probed else Standing("ready", "")
    async with AsyncExitStack() as stack:
        probe = await stack.enter_async_context(open_probe(spec, url))
        me = await stack.enter_async_context(
            register(
                etcd,
                spec.endpoint,
                spec.card_from({}),
                url=_root_of(spec.advertise) or url,
                id=spec.id,
                ttl=spec.ttl,
                labels=spec.labels,
                group=spec.group,
                state="starting" if spec.command else first.state,
                reason=first.reason,
            )
        )
        log.info("registered %s%s", me.name, me.lifecycle.url and f" at {me.lifecycle.url}")
        registered(me)
        child = await stack.enter_async_context(launch(spec.command, spec.stop_timeout)) if spec.command else None
        tasks = await stack.enter_async_context(background())
        monitor = Monitor(me, spec, probe)
        tasks.start_soon(monitor.run)
        if probed:
            tasks.start_soon(detect_exit, *socket_address(url), monitor.died, monitor.look)
            if url != given:
                tasks.start_soon(_refuse_loopback_only, given, url)
        await _until_stopped(monitor, child, spec, stops)
        if child:
            status = await child.stop(spec.stop_timeout)
            monitor.standing = Standing("gone", f"the engine exited with status {status}", stopping=True)
            log.info("%s is gone: %s", me.name, monitor.standing.reason)
            with anyio.move_on_after(SETTLE):
                await me.update(state="gone", reason=monitor.standing.reason)
    return status


def _root_of(url: str) -> str:
    """OpenAI clients are given a URL that ends in `/v1`, so users give us that too."""
    return url.rstrip("/").removesuffix("/v1") if url.startswith("http") else url


async def _until_stopped(monitor: Monitor, child: Child | None, spec: WorkerSpec, stops: Latest[int]) -> None:
    async def notice_exit(child: Child) -> None:
        await child.wait()
        tasks.cancel_scope.cancel()

    async with background() as tasks:
        if child:
            tasks.start_soon(notice_exit, child)
        await stops.until(bool)
        await _drain(monitor, spec, stops, owns_engine=child is not None)


async def _drain(monitor: Monitor, spec: WorkerSpec, stops: Latest[int], owns_engine: bool) -> None:
    counted = monitor.facts.counts_requests
    timeout = DRAIN_TIMEOUT if counted else BLIND_DRAIN if owns_engine else SETTLE
    was = monitor.standing.state
    monitor.observe("stop", "the sidecar is stopping")
    if was in ("starting", "gone"):
        return

    async def hurry() -> None:
        await stops.until(lambda count: count > 1)
        tasks.cancel_scope.cancel()

    with anyio.move_on_after(timeout if spec.drain_timeout is None else spec.drain_timeout):
        async with background() as tasks:
            tasks.start_soon(hurry)
            await anyio.sleep(SETTLE)
            while await monitor.in_flight() != 0:
                await anyio.sleep(0.1)
        return
    if counted:
        log.warning("the drain ran out of time, with requests still in flight")


async def _refuse_loopback_only(given: str, advertised: str) -> None:
    """An engine that answers here, and not at the host's own address, can serve nobody else."""

    async def listens(url: str) -> bool:
        with suppress(NotReady):
            return bool(await TcpProbe(*socket_address(url)).facts())
        return False

    while not await listens(advertised):
        if await listens(given) and not await listens(advertised):
            raise InvalidInput(
                f"the engine answers at {given} but not at {advertised}, so other hosts can't call it;"
                " have it listen on 0.0.0.0, or give --advertise"
            )
        await anyio.sleep(1)
