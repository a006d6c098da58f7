"""A sidecar from start to end: register, launch, follow, drain, stop, revoke."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import anyio
from anyio.abc import TaskStatus

from .._support.addresses import host_and_port, is_this_host, reachable_url, socket_address
from .._support.backoff import Backoff
from .._support.latest import Latest
from .._support.tasks import background, gather, leaves
from .._support.telemetry import log
from ..errors import InvalidInput, RollbookError
from ..etcd import Etcd
from ..etcd.leases import LeaseRenewer
from .child import Child, check_command, launch
from .config import WorkerSpec
from .exit_detector import PAUSE
from .leaving import drain_own
from .lifecycle import FORGIVEN_AFTER, LONGEST_PROBATION
from .listing import SETTLE, is_held
from .listings import Listings
from .monitor import Monitor, Observation
from .preflight import check_file_limit, check_port_is_free, claim_port, listens
from .probes import Probe, probe_for

# The exit detectors of one sidecar make at most this many connections a second.
_CONNECTIONS_A_SECOND = 100


async def run_sidecar(
    etcd: Etcd,
    specs: Sequence[WorkerSpec],
    stops: Latest[int],
    registered: Callable[[Listings], None] = lambda _: None,
) -> int:
    """Run until `stops` is above 0, or its only engine, which it launched, ends. At 2, draining is cut short.

    Returns the exit status to pass on. An error of one worker stops them all in order, and is then raised.
    """
    check_file_limit(specs)
    async with AsyncExitStack() as stack:
        claims = stack.enter_context(ExitStack())
        sidecars = []
        for spec in specs:
            url = await _callable_url(spec, etcd)
            check_command(spec)
            probe = probe_for(spec, url)
            sidecars.append(sidecar := _Sidecar(etcd, spec, url, probe, stops, len(specs)))
            if spec.command and url and (spec.probe_kind != "none" or await is_this_host(socket_address(url)[0])):
                await sidecar.check_port()
                claim_port(url, claims)
                sidecar.owns_port = True
        renewer = await stack.enter_async_context(etcd.services.share(LeaseRenewer, etcd))
        await gather(partial(sidecar.run, registered, renewer.pacer.give_way) for sidecar in sidecars)
    for sidecar in sidecars:
        if sidecar.error:
            raise sidecar.error
    return next(filter(None, (sidecar.status for sidecar in sidecars)), 0)


class _Sidecar:
    """The life of one engine. Whatever ends it, a launched engine is drained before it is stopped."""

    def __init__(self, etcd: Etcd, spec: WorkerSpec, url: str, probe: Probe, stops: Latest[int], engines: int) -> None:
        self.status = 0
        self.error: RollbookError | None = None
        self.owns_port = False
        self._etcd, self._spec, self._url, self._stops, self._engines = etcd, spec, url, stops, engines
        self._monitor = Monitor(spec, url, probe)
        self._listings = Listings(etcd, spec, _root_of(spec.advertise) or url, self._monitor)
        self._label = host_and_port(*socket_address(url)) if url else f"rank {spec.group and spec.group.rank}"

    async def run(self, registered: Callable[[Listings], None], give_way: Callable[[], Awaitable[None]]) -> None:
        await give_way()
        async with background() as tasks:
            await tasks.start(self._keep_listed)
            if self.error:
                return
            registered(self._listings)
            tasks.start_soon(self._monitor.run, max(PAUSE, self._engines / _CONNECTIONS_A_SECOND), give_way)
            if self._spec.probe_kind != "none" and self._url != _root_of(self._spec.url):
                tasks.start_soon(self._refuse_loopback_only)
            await (self._keep_launched() if self._spec.command else self._until_stopped(None))
            with anyio.move_on_after(SETTLE):
                await self._listings.published()

    async def check_port(self) -> None:
        for url in {_root_of(self._spec.url), self._url}:
            await check_port_is_free(url)

    def _give_up(self, error: RollbookError | None = None) -> None:
        self.error = self.error or error
        self._stops.set(max(1, self._stops.value))

    async def _keep_listed(self, task_status: TaskStatus[None]) -> None:
        started = False
        try:
            async with background() as tasks:
                await tasks.start(self._listings.run)
                task_status.started()
                started = True
                await anyio.sleep_forever()
        except* RollbookError as errors:
            self._give_up(leaves(errors)[0])  # type: ignore[arg-type]
        if not started:
            task_status.started()

    async def _keep_launched(self) -> None:
        """One of several engines is launched again when it ends. A lone one is left to the sidecar's supervisor."""
        backoff = Backoff(1, LONGEST_PROBATION)
        while not self._stops.value:
            started = anyio.current_time()
            try:
                await self._launch_once()
            except InvalidInput as error:
                if self._engines == 1:
                    self._give_up(error)
                else:
                    log.warning("%s can't be launched: %s", self._label, error)
            if self._monitor.restart_wanted.value and not self.error:
                self.status = 0
            elif self._engines == 1:
                self._give_up()
            elif not self._stops.value:
                self.status = 0
                if anyio.current_time() - started > FORGIVEN_AFTER:
                    backoff.reset()
                await self._unless_stopped(backoff.pause, at=1)

    async def _launch_once(self) -> None:
        self._monitor.restart_wanted.set(False)
        if self.owns_port:
            await self.check_port()
        async with launch(self._spec, f"[{self._label}] " if self._engines > 1 else "") as child:
            self._monitor.observe("launched", "the engine has been launched")
            await self._until_stopped(child)
            self.status = await child.stop(self._spec.stop_timeout)
            if not (self._stops.value or self._monitor.restart_wanted.value):
                for me in self._listings.registrations:
                    # vLLM shuts down in order when its core dies. But a command that is not probed may be a job.
                    if self.status or not (self._spec.probe_kind == "none" or is_held(me)):
                        me._note_crash(self.status)
            self._monitor.observe("exited", f"the engine exited with status {self.status}")

    async def _until_stopped(self, child: Child | None) -> None:
        async def notice_exit(child: Child) -> None:
            await child.wait()
            tasks.cancel_scope.cancel()

        async def notice_restart() -> None:
            await self._monitor.restart_wanted.until(bool)
            if self._may_be_busy:
                await self._drain()
            if not self._stops.value:
                log.info("%s is restarted, as its mark asks", self._label)
                tasks.cancel_scope.cancel()

        async def notice_a_hung_exit(child: Child) -> None:
            """A shell is left alone, since it may be starting the engine again."""
            seen = self._monitor.seen
            while True:
                await seen.until(_has_closed_for_good)
                with anyio.move_on_after(self._spec.hang_timeout) as waiting:
                    await seen.until(lambda now: not _has_closed_for_good(now))
                if waiting.cancelled_caught and not (self._stops.value or child.is_a_shell):
                    log.warning("%s has closed its port, but doesn't exit; it is stopped", self._label)
                    tasks.cancel_scope.cancel()

        async with background() as tasks:
            if child:
                tasks.start_soon(notice_a_hung_exit, child)
                tasks.start_soon(notice_exit, child)
                tasks.start_soon(notice_restart)
            await self._stops.until(bool)
            was_serving = self._may_be_busy
            self._monitor.observe("stop", "the sidecar is stopping", may_finish=True)
            if was_serving:
                await self._unless_stopped(self._drain, at=2)

    @property
    def _may_be_busy(self) -> bool:
        return self._monitor.standing.may_have_requests or self._monitor.standing.state == "unhealthy"

    async def _drain(self) -> None:
        await drain_own(self._etcd, self._spec, self._listings, self._monitor, self._label)

    async def _unless_stopped(self, work: Callable[[], Awaitable[None]], at: int) -> None:
        async def interrupt() -> None:
            await self._stops.until(lambda count: count >= at)
            tasks.cancel_scope.cancel()

        async with background() as tasks:
            tasks.start_soon(interrupt)
            await work()

    async def _refuse_loopback_only(self) -> None:
        """An engine that answers here, and not at the host's own address, can serve nobody else."""
        given = _root_of(self._spec.url)
        while not await listens(self._url):
            if await listens(given) and not await listens(self._url):
                self._give_up(
                    InvalidInput(
                        f"the engine answers at {given} but not at {self._url}, so other hosts can't call it;"
                        " have it listen on 0.0.0.0, or give --advertise"
                    )
                )
                return
            await anyio.sleep(1)


def _has_closed_for_good(seen: Observation) -> bool:
    return seen.standing.state == "gone" and not seen.standing.may_have_requests


async def _callable_url(spec: WorkerSpec, etcd: Etcd) -> str:
    """Where the sidecar calls the engine. Unless an address is advertised, other hosts must be able to as well."""
    if not spec.advertise:
        return await reachable_url(_root_of(spec.url), etcd.settings.addresses)
    if await reachable_url(spec.advertise, etcd.settings.addresses) != spec.advertise:
        raise InvalidInput(f"other hosts can't call {spec.advertise}, and etcd is on another host")
    return _root_of(spec.url)


def _root_of(url: str) -> str:
    """OpenAI clients are given a URL that ends in `/v1`, so users give us that too."""
    return url.rstrip("/").removesuffix("/v1") if url.startswith("http") else url
