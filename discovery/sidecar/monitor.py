"""Probes one engine, and holds what is known of it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import anyio

from .._support.addresses import socket_address
from .._support.latest import Latest
from .._support.tasks import background
from .._support.telemetry import log
from .config import WorkerSpec
from .engines.client import NotReady
from .engines.engine import Facts
from .exit_detector import detect_exit
from .lifecycle import Signal, Standing
from .local_engine import LocalEngine
from .probes import Probe

_WHILE_UNSURE = 0.5


@dataclass(frozen=True)
class Observation:
    standing: Standing
    facts: Facts = field(default_factory=Facts)
    """The last that it told. They outlast the engine."""
    restarts: int = 0


class Count(NamedTuple):
    """An engine's requests in flight."""

    requests: int | None
    """None is unknown, and never stands for zero."""
    countable: bool = True
    """False where asking again would not help."""


class Monitor:
    """Turns one engine's answers into `seen`, by way of the lifecycle table. It knows nothing of etcd."""

    def __init__(self, spec: WorkerSpec, url: str, probe: Probe) -> None:
        unprobed = spec.probe_kind == "none" and not spec.command
        self.seen = Latest(Observation(Standing("ready", "") if unprobed else Standing(exited=bool(spec.command))))
        self.restart_wanted = Latest(False)
        """Set by any of the engine's workers, and reset by whoever launches it."""
        self.is_held: Callable[[], bool] = lambda: False
        """Whether the engine's workers are cordoned. Whoever lists them sets it."""
        self._spec, self._url, self._probe = spec, url, probe
        self._local = LocalEngine(*socket_address(url)) if url.startswith("http") else None
        self._deaths = 0
        self._look = asyncio.Event()
        self._probe_ended = Latest(None)

    @property
    def standing(self) -> Standing:
        return self.seen.value.standing

    async def run(self, pause: float, give_way: Callable[[], Awaitable[None]]) -> None:
        """`pause` is the exit detector's. `give_way` comes before each probe."""
        async with background() as tasks:
            if self._spec.probe_kind != "none":
                tasks.start_soon(detect_exit, self._url, self._probe, self._fail, self._look.set, pause)
                if self._local:
                    tasks.start_soon(self._local.locate)  # Now, so that no look-up delays the news of a death.
            await self._keep_probing(give_way)
            await anyio.sleep_forever()

    def observe(self, signal: Signal, reason: str = "", *, may_finish: bool = False) -> None:
        before = self.seen.value
        standing = before.standing.after(signal, reason, anyio.current_time(), may_finish, self.is_held())
        if signal in ("dead", "exited"):
            self._deaths += 1
            self._probe.forget()
        if signal == "launched":
            self._look.set()
        if standing != before.standing:
            returned = before.standing.state == "gone" != standing.state
            self.seen.set(replace(before, standing=standing, restarts=before.restarts + returned))

    async def look_afresh(self) -> None:
        """Until the facts are newer than this call, or the engine is out of service."""
        probes = self._probe_ended.reader()
        for _ in range(3):  # One may be under way, and only every second one asks for the card.
            if self.standing.state in ("ready", "paused"):
                self._look.set()
                await probes.next()

    async def count(self, was_idle: bool = False) -> Count:
        """On evidence that is newer than this call: the engine's own count, or else its open connections."""
        if self.standing.state == "gone":
            if not self.standing.may_have_requests:
                return Count(0)
            return Count(await self._open_connections(refused=True))
        if self.standing.state == "starting" and not self.seen.value.facts.cards:
            return Count(0)  # It has never been routable.
        cannot_tell = False
        with anyio.move_on_after(self._spec.patience), suppress(NotReady):
            if (requests := await self._probe.in_flight(was_idle)) is not None:
                return Count(requests)
            cannot_tell = True
        connections = await self._open_connections()
        return Count(connections, connections is not None or not cannot_tell)

    async def _open_connections(self, refused: bool = False) -> int | None:
        return await self._local.connections(refused) if self._local else None

    async def _keep_probing(self, give_way: Callable[[], Awaitable[None]]) -> None:
        while not self.standing.stopping:
            await give_way()
            self._look.clear()
            deaths = self._deaths
            try:
                facts = await self._probe.facts()
                if deaths == self._deaths and not (self.standing.stopping or self.standing.exited):
                    self._take(facts)
            except NotReady as verdict:
                if deaths == self._deaths:  # Else the answer is outdated.
                    await self._fail(verdict)
            except Exception as error:  # An answer that nobody foresaw must not stop a launched engine.
                log.debug("the probe's error", exc_info=True)
                await self._fail(NotReady("failing", f"its answer made the probe raise {type(error).__name__}"))
            self._probe_ended.set(None)
            interval, unsure = self._spec.probe_interval, self.standing.state == "starting" or self.standing.suspect
            with anyio.move_on_after(min(interval, _WHILE_UNSURE) if unsure else interval):
                async with background() as tasks:
                    if self.standing.state == "ready" and not unsure:
                        tasks.start_soon(self._look_when_paused)
                    await self._look.wait()

    async def _look_when_paused(self) -> None:
        await self._probe.until_paused()
        self._look.set()

    async def _fail(self, verdict: NotReady) -> None:
        """An engine that still answers, has closed its port in order, or is in a long step may end its requests."""
        since, deaths = self.standing.finishing_since, self._deaths
        in_time = since is None or anyio.current_time() - since < self._spec.finishing_time
        may_finish, reason = in_time and self.standing.may_have_requests, str(verdict)
        if verdict.signal == "hung":
            may_finish = may_finish and self._local is not None and await self._local.is_computing()
            reason += "; it is computing, so a step may take longer than --hang-timeout allows" * may_finish
        elif verdict.signal == "dead" and self.standing.may_have_requests:
            if (connections := await self._open_connections(refused=True)) is not None:
                may_finish = connections > 0
            may_finish &= self._local is not None
            reason += "; it may be finishing its requests" * may_finish
        if deaths == self._deaths:  # Else it has ended while we looked, and another may run by now.
            self.observe(verdict.signal, reason, may_finish=may_finish)

    def _take(self, facts: Facts) -> None:
        seen = self.seen.value
        before = seen.facts
        counter_fell = facts.steps is not None and facts.steps < (before.steps or 0)
        restarted = counter_fell or (before.process is not None and facts.process not in (None, before.process))
        if facts != before:
            self.seen.set(replace(seen, facts=facts, restarts=seen.restarts + restarted))
        self.observe("asleep" if facts.asleep else "ok", facts.asleep)
