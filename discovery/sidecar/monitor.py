"""Probes one engine, and keeps its registration in step with what it finds."""

import asyncio
from urllib.parse import urlsplit

import anyio

from .._support.latest import Latest
from .._support.tasks import gather
from .._support.telemetry import log
from ..errors import EtcdError, InvalidInput
from ..registrar.registration import Registration, Update
from .config import WorkerSpec, merged
from .engines.client import NotReady
from .engines.openai import Facts
from .lifecycle import Progress, Signal, Standing
from .probes import Probe

_QUICK_INTERVAL = 0.25
# Time for frontends to see a withdrawal, and for the requests that they had sent to arrive.
SETTLE = 0.5


class Monitor:
    def __init__(self, me: Registration, spec: WorkerSpec, probe: Probe) -> None:
        self.standing = Standing()
        self.facts = Facts()
        self._me, self._spec, self._probe = me, spec, probe
        self._progress = Progress()
        self._deaths = 0
        self._look = asyncio.Event()
        self._unpublished: Latest[Update] = Latest({})

    async def run(self) -> None:
        await gather([self._keep_probing, self._keep_publishing, self._count_while_cordoned])

    def look(self) -> None:
        """Probe now."""
        self._look.set()

    def died(self, verdict: NotReady) -> None:
        self._deaths += 1
        self.observe(verdict.signal, str(verdict))

    def observe(self, signal: Signal, reason: str = "") -> None:
        before, self.standing = self.standing, self.standing.after(signal, reason, anyio.current_time())
        state, reason = self.standing.state, self.standing.reason
        if signal == "dead":
            self._probe.forget()
            self.facts, self._progress = Facts(), Progress()
        if (state, reason) != (before.state, before.reason):
            log.info("%s is %s%s", self._me.name, state, reason and f": {reason}")
            self._publish({"state": state, "reason": reason})
        if before.state == "gone" != state:
            self._publish({"restarted": True})

    async def in_flight(self) -> int | None:
        if self.standing.state == "gone" or (self.standing.state == "starting" and not self.facts.card):
            return 0
        with anyio.move_on_after(self._spec.hang_timeout):
            return await self._probe.in_flight()
        return None

    async def _keep_probing(self) -> None:
        while not self.standing.stopping:
            self._look.clear()
            deaths = self._deaths
            try:
                facts = await self._ask()
                if deaths == self._deaths and not self.standing.stopping:  # Else the answer is outdated.
                    self._take(facts)
            except NotReady as verdict:
                if deaths == self._deaths:
                    self.observe(verdict.signal, str(verdict))
            interval, unsure = self._spec.probe_interval, self.standing.state == "starting" or self.standing.suspect
            with anyio.move_on_after(min(interval, 2 * _QUICK_INTERVAL) if unsure else interval):
                await self._look.wait()

    async def _ask(self) -> Facts:
        with anyio.move_on_after(self._spec.hang_timeout):
            return await self._probe.facts()
        hint = "; does it speak TLS?" if self._spec.url.startswith("https") and not self.facts.card else ""
        raise NotReady("hung", f"it has not answered for {self._spec.hang_timeout:g} s{hint}")

    def _take(self, facts: Facts) -> None:
        before, now = self.facts, anyio.current_time()
        self._progress = self._progress.after(facts.activity, 0 if facts.asleep else facts.running, now)
        if self._progress.stuck_for(now) > self._spec.hang_timeout:
            raise NotReady("hung", f"it has requests, and has made no progress for {self._spec.hang_timeout:g} s")
        if (facts.card, facts.adapters, facts.counts_requests) != (
            before.card,
            before.adapters,
            before.counts_requests,
        ):
            self._publish(self._describe(facts))
        counter_fell = facts.steps is not None and facts.steps < (before.steps or 0)
        if counter_fell or (before.process is not None and facts.process not in (None, before.process)):
            self._publish({"restarted": True})
        self.facts = facts
        self.observe("asleep" if facts.asleep else "ok", facts.asleep)

    def _describe(self, facts: Facts) -> Update:
        told = facts.card
        if "disaggregated_endpoint" in told.get("runtime_config", {}):
            host = urlsplit(self._me.lifecycle.url).hostname
            told = merged(told, {"runtime_config": {"disaggregated_endpoint": {"bootstrap_host": host}}})
        try:
            card = self._spec.card_from(told)
        except InvalidInput as error:
            raise NotReady("failing", str(error)) from None
        update: Update = {"adapters": facts.adapters, "counts_requests": facts.counts_requests}
        return update | {"card": card} if card else update

    def _publish(self, update: Update) -> None:
        self._unpublished.set(self._unpublished.value | update)

    async def _keep_publishing(self) -> None:
        """Apart from probing, so that a slow etcd delays no probe."""
        while True:
            update = await self._unpublished.until(bool)
            self._unpublished.set({})
            try:
                await self._me.update(**update)
            except (InvalidInput, EtcdError) as error:
                self.facts = Facts()
                self.observe("hung", f"what the engine tells can't be registered: {error}")

    async def _count_while_cordoned(self) -> None:
        def is_cordoned(me: Registration) -> bool:
            return bool(me.mark and me.mark.cordoned)

        while True:
            await self._me.wait_for(is_cordoned)
            log.info("%s is cordoned", self._me.name)
            await anyio.sleep(SETTLE)
            while is_cordoned(self._me):
                count = await self.in_flight()
                if count != self._me.lifecycle.in_flight:
                    self._publish({"in_flight": count})
                with anyio.move_on_after(self._spec.probe_interval if count == 0 else _QUICK_INTERVAL):
                    await self._me.wait_for(lambda me: not is_cordoned(me))
            self._publish({"in_flight": None})
