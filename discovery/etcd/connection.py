"""A connection to a cluster: one working link at a time, replaced whenever it breaks."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TypeVar

import anyio

from .._support.backoff import Backoff
from .._support.latest import Latest
from .._support.rpc import Home, let_cancellations_land
from .._support.services import Services, open_services
from .._support.tasks import ShieldedTask, background, leaves
from .._support.telemetry import log
from .._support.timing import DEFAULT_TIMING, Timing
from ..errors import AccessDenied, Closed, Compacted, EtcdError, InvalidInput, Unreachable
from .dialling import dial
from .link import Link, Token
from .settings import Credentials, Settings

T = TypeVar("T")

# Dialling tries the login, so for this long it needs no second try.
_JUST_DIALLED = 1.0


class Etcd:
    """What `connect` gives. Pass it to `register` and `watch`; one is enough for a process.

    It holds at most one link, which all its users share, and dials the next as soon as that breaks. No work
    is carried from link to link: what must outlast a fault runs under `attempt` or `sustain`, and starts over.
    It belongs to one process and one event loop.
    """

    def __init__(self, settings: Settings, services: Services) -> None:
        self.settings = settings
        self.timing = settings.timing
        self.services = services
        self.home = Home()
        self.was_reached = False
        self._token = Token()
        self._state: Latest[Link | EtcdError | Closed | None] = Latest(None)

    def __repr__(self) -> str:
        return f"<Etcd {','.join(self.settings.addresses)}>"

    def check(self) -> None:
        """Raise if this connection can't be used here and now."""
        self.home.check()
        if isinstance(self._state.value, Closed):
            raise Closed("the connection to etcd is closed")

    @property
    def error(self) -> EtcdError | None:
        """Why there is no working link at the moment."""
        state = self._state.value
        return state.error if isinstance(state, Link) else state if isinstance(state, EtcdError) else None

    async def link(self, timeout: float = math.inf) -> Link:
        """A working link, as soon as there is one."""
        self.check()
        deadline, states = anyio.current_time() + timeout, self._state.reader()
        while not (isinstance(link := self._state.value, Link) and link.error is None):
            with anyio.CancelScope(deadline=deadline) as waiting:
                await states.next()
            if waiting.cancelled_caught:
                raise self._gave_up(timeout)
            self.check()
        return link

    async def attempt(self, work: Callable[[Link], Awaitable[T]], timeout: float = 10) -> T:
        """Run `work`, which must be safe to repeat, on one link after another until `timeout`."""
        deadline = anyio.current_time() + timeout
        while True:
            link = await self.link(max(0, deadline - anyio.current_time()))
            try:
                return await work(link)
            except (Unreachable, Compacted):
                if anyio.current_time() > deadline:
                    raise

    async def sustain(self, work: Callable[[Link], Awaitable[None]], interrupted: Callable[[EtcdError], None]) -> None:
        """Keep `work` running, on one link after another, until cancelled."""
        backoff, denied_before, link = Backoff(longest=self.timing.longest_backoff), False, None
        while True:
            if self.error is not None:
                interrupted(self.error)
            last, link = link, await self.link()
            started = anyio.current_time()
            try:
                async with background() as tasks:
                    tasks.start_soon(_raise_when_broken, link)
                    if link is last or started - link.opened_at > _JUST_DIALLED:
                        await link.ping()  # Renews the token that the work's streams will open with.
                    await work(link)
            except* (EtcdError, InvalidInput) as failures:
                error = link.error or _as_etcd_error(failures.exceptions[0])
            interrupted(error)
            if anyio.current_time() - started > 1:
                backoff.reset()
                denied_before = False
            # The first refusal may be no more than a stream's expired token.
            if denied_before and isinstance(error, AccessDenied):
                with anyio.move_on_after(self.timing.pause_when_denied):
                    await link.broken.wait()
            denied_before = isinstance(error, AccessDenied)
            await backoff.pause()

    @asynccontextmanager
    async def staying_connected(self) -> AsyncIterator[None]:
        """Keep a link until the block ends, which closes the connection for good."""
        try:
            with closing(ShieldedTask(self.services.tasks, self._stay_connected)):
                yield
        finally:
            self._state.set(Closed())
            await let_cancellations_land()

    async def _stay_connected(self) -> None:
        backoff = Backoff(longest=self.timing.longest_backoff)
        failed: Link | None = None
        while True:
            try:
                link = await dial(self.settings, self._token, failed.server if failed else None)
            except (EtcdError, InvalidInput) as cause:
                error = _as_etcd_error(cause)
                is_raised = self._state.value is None and isinstance(error, AccessDenied)  # By `first_link`.
                if not is_raised and str(error) != str(self.error):
                    log.warning("waiting for etcd: %s", error)
                self._state.set(error)
                await (
                    anyio.sleep(self.timing.pause_when_denied) if isinstance(error, AccessDenied) else backoff.pause()
                )
                continue
            if self._state.value is not None:
                log.info("connected to etcd at %s", link.address)
            if failed:
                link.size_pages_after(failed)
            self.was_reached, link.opened_at = True, anyio.current_time()
            self._state.set(link)
            try:
                await link.broken.wait()
            finally:
                await link.close()
            log.warning("reconnecting: %s", link.error)
            failed = link
            if anyio.current_time() - link.opened_at > 1:
                backoff.reset()
            await backoff.pause()

    async def first_link(self) -> None:
        with anyio.move_on_after(self.settings.timeout):
            await self._state.until(lambda state: isinstance(state, Link | AccessDenied))
        if isinstance(self._state.value, AccessDenied):
            raise self._state.value
        if not isinstance(self._state.value, Link):
            raise self._gave_up(self.settings.timeout)

    async def first_try(self) -> None:
        """Briefly, for a program that can start without etcd."""
        with anyio.move_on_after(self.timing.cache_wait):
            await self._state.until(lambda state: state is not None)
        if isinstance(self._state.value, AccessDenied):
            raise self._state.value

    def _gave_up(self, timeout: float) -> EtcdError:
        cause = self.error or Unreachable(f"etcd at {', '.join(self.settings.addresses)} did not answer")
        return type(cause)(f"{cause} (gave up after {timeout:.3g} s)")


async def _raise_when_broken(link: Link) -> None:
    await link.broken.wait()
    raise Unreachable(str(link.error))


def _as_etcd_error(error: BaseException) -> EtcdError:
    """A credentials file that turns unreadable while running is one more reason to be denied."""
    error = leaves(error)[0]
    return error if isinstance(error, EtcdError) else AccessDenied(str(error))


@asynccontextmanager
async def connect(
    endpoints: str | None = None,
    *,
    timeout: float | None = None,
    key_prefix: str | None = None,
    credentials: Credentials | None = None,
    cache_dir: str | Path | None = None,
    timing: Timing = DEFAULT_TIMING,
) -> AsyncIterator[Etcd]:
    """Connect to etcd, and stay connected through its faults until the block ends.

    `endpoints` is a comma-separated list. Each argument that is left out comes from the environment.
    Entering waits up to `timeout` seconds for etcd, but fails at once on refused credentials. With a
    `cache_dir`, from which watches can start, that wait is left to whatever first needs etcd.
    """
    settings = Settings.resolve(
        endpoints, timeout=timeout, key_prefix=key_prefix, credentials=credentials, cache_dir=cache_dir, timing=timing
    )
    async with connecting(settings) as etcd:
        await (etcd.first_try() if settings.caching else etcd.first_link())
        yield etcd


@asynccontextmanager
async def connecting(settings: Settings) -> AsyncIterator[Etcd]:
    """A connection that may not have reached etcd yet."""
    settings.credentials()
    async with open_services() as services:
        etcd = Etcd(settings, services)
        async with etcd.staying_connected():
            yield etcd
