"""Keeps one worker's registration in step with what is known of its engine."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import anyio

from .._support.latest import Condition
from .._support.tasks import background, gather
from .._support.telemetry import log
from ..errors import EtcdError, InvalidInput
from ..format.cards import ModelCard
from ..format.records import State, is_cordoned
from ..registrar.desired import MAX_ADAPTER_NAME, MAX_ADAPTERS
from ..registrar.registration import Registration
from .config import Fields, WorkerSpec, merged
from .monitor import Count, Monitor

# Time for frontends to see a withdrawal, and for the requests that they had sent to arrive.
SETTLE = 0.5
_WHILE_BUSY = 0.25
# A worker that was idle stays so for as long as it takes to look again, unless that takes longer than this.
_RECOUNT_TIME = 1.0
_NO_MODEL = "each model that the engine can serve is a worker of its own"


def is_held(me: Registration) -> bool:
    return is_cordoned(me.mark)


class Listing:
    """One worker: an engine, or one model of an engine that has several.

    What is stored is a function of the monitor's last observation, so a slow etcd delays no probe and loses no change.
    `told` picks this worker's card from the engine's facts.
    """

    def __init__(self, me: Registration, spec: WorkerSpec, monitor: Monitor, told: Callable[[], Fields | None]) -> None:
        self.me = me
        self._spec, self._monitor, self._told = spec, monitor, told
        self._changed = Condition()
        self._count, self._counted_for = Count(None), 0.0
        self._withheld = ""
        self._described: tuple[object, dict[str, Any], str] = (None, {}, "")
        self._sent: dict[str, Any] = {"restarts": monitor.seen.value.restarts}
        self._stored = Condition()

    async def run(self) -> None:
        await gather([self._follow_monitor, self._keep_publishing, self._count_while_cordoned, self._hear_restarts])

    def withhold(self, reason: str) -> None:
        """Keep it from being routable, or with no reason stop doing so."""
        self._withheld = reason
        self._changed.notify()

    async def published(self) -> None:
        await self._stored.until(lambda: not self._unsent())

    async def _follow_monitor(self) -> None:
        observations = self._monitor.seen.reader()
        while True:
            self._changed.notify()
            await observations.next()

    async def _keep_publishing(self) -> None:
        while True:
            await self._changed.until(self._unsent)
            changes = self._unsent()
            if "state" in changes:
                log.info("%s is %s%s", self.me.name, changes["state"], changes["reason"] and f": {changes['reason']}")
            if changes.get("state") == "gone" and self._is_unlaunched_and_in_service:
                self.me._note_crash(None)
            update = {name: value for name, value in changes.items() if name != "restarts"}
            described = self._described[0]
            try:
                await self.me.update(**update, restarted="restarts" in changes)
            except (InvalidInput, EtcdError) as error:
                if not changes.keys() & {"card", "adapters", "caveats"}:
                    raise
                self._described = described, {}, f"what the engine tells can't be registered: {error}"
            else:
                self._sent |= changes
            self._stored.notify()

    @property
    def _is_unlaunched_and_in_service(self) -> bool:
        """If such an engine ends now, nobody has asked it to, as far as we can tell."""
        was_serving = self.me.lifecycle.state in ("ready", "paused", "unhealthy") and not is_held(self.me)
        return was_serving and not (self._spec.command or self._monitor.standing.stopping)

    def _unsent(self) -> dict[str, Any]:
        seen = self._monitor.seen.value
        state, reason = seen.standing.state, seen.standing.reason
        fields, refusal = self._description()
        if state in ("ready", "paused") and refusal:
            state, reason = "unhealthy", refusal
        elif state == "ready" and self._told() is None:
            state, reason = self._without_model()
        elif state == "ready" and self._withheld:
            state, reason = "paused", self._withheld
        wanted = fields | {
            "state": state,
            "reason": reason,
            "finishing": seen.standing.finishing_since is not None or (state == "unhealthy" and bool(refusal)),
            "counts_requests": seen.facts.counts_requests and self._count.countable,
            "in_flight": self._count.requests,
            "counted_for": self._counted_for,
            "restartable": bool(self._spec.command),
            "restarts": seen.restarts,
        }
        changes = {name: value for name, value in wanted.items() if name not in self._sent or self._sent[name] != value}
        for pair in ("state", "reason"), ("in_flight", "counted_for"):
            changes |= {name: wanted[name] for name in pair if changes.keys() & pair}
        return changes

    def _without_model(self) -> tuple[State, str]:
        given = self._spec.given_name
        if self.me.card and (not given or self._sent.get("state") in ("ready", "draining")):
            return "draining", "the engine no longer lists it"
        return "starting", f"the engine has no model {given!r} to serve" if given else _NO_MODEL

    def _description(self) -> tuple[dict[str, Any], str]:
        """The card, adapters and caveats; or else why the worker can't have them."""
        facts, told = self._monitor.seen.value.facts, self._told()
        if (source := (told, facts.adapters, facts.caveats)) != self._described[0]:
            try:
                self._described = source, self._describe(told, facts.adapters, facts.caveats), ""
            except InvalidInput as error:
                self._described = source, {}, f"what the engine tells can't be registered: {error}"
        return self._described[1:]

    def _describe(self, told: Fields | None, adapters: list[str], caveats: list[str]) -> dict[str, Any]:
        if told is None:
            return {}
        if "disaggregated_endpoint" in told.get("runtime_config", {}):
            host = urlsplit(self.me.lifecycle.url).hostname
            told = merged(told, {"runtime_config": {"disaggregated_endpoint": {"bootstrap_host": host}}})
        fit = sorted({name for name in adapters if name.strip() and len(name) <= MAX_ADAPTER_NAME})[:MAX_ADAPTERS]
        if left_out := len(set(adapters)) - len(fit):
            limits = f"a worker has at most {MAX_ADAPTERS:,}, with names of 1 to {MAX_ADAPTER_NAME} characters"
            caveats = [*caveats, f"{left_out} of its adapters: {limits}"]
        card = _usable_card(self._spec, told)
        return {"caveats": tuple(caveats)} | ({"card": card, "adapters": fit} if card else {})

    async def _hear_restarts(self) -> None:
        while True:
            await self.me.wait_for(_is_asked_to_restart)
            self._monitor.restart_wanted.set(True)
            await self._stored.until(lambda: not _is_asked_to_restart(self.me))

    async def _count_while_cordoned(self) -> None:
        while True:
            await self.me.wait_for(is_held)
            log.info("%s is cordoned", self.me.name)
            async with background() as tasks:
                tasks.start_soon(self._keep_counting)
                await self.me.wait_for(lambda me: not is_held(me))
            self._set_count(Count(None), 0)

    async def _keep_counting(self) -> None:
        """A drain's question starts a count at once. It answers only the question that was known before it began."""
        question, pause = 0.0, SETTLE
        while True:
            with suppress(TimeoutError):
                await self.me.wait_for(partial(_has_other_question, question), pause)
            question = _question_of(self.me)
            if is_from_rollout := question != self._counted_for and bool(self.me.mark and self.me.mark.rollout):
                await self._monitor.look_afresh()  # Its command may have changed the engine.
            if self._monitor.seen.value.facts.counts_requests:
                was_idle, count = self._count.requests == 0 and question == self._counted_for, Count(None)
                with anyio.move_on_after(_RECOUNT_TIME if was_idle else None):
                    count = await self._monitor.count(was_idle)
                self._set_count(count, question)
            elif is_from_rollout:
                self._set_count(Count(None), question)
            resting = self._count.requests == 0 or not self._count.countable
            pause = self._spec.probe_interval if resting else _WHILE_BUSY

    def _set_count(self, count: Count, question: float) -> None:
        self._count, self._counted_for = count, question
        self._changed.notify()


def _is_asked_to_restart(me: Registration) -> bool:
    return bool(me.mark and me.mark.cordoned and me.mark.restart == me.lifecycle.incarnation)


def _question_of(me: Registration) -> float:
    return me.mark.recount if me.mark else 0


def _has_other_question(known: float, me: Registration) -> bool:
    return _question_of(me) != known


def _usable_card(spec: WorkerSpec, told: Fields) -> ModelCard | None:
    """A figure that no card can hold is left out, so that it doesn't cost the worker its place."""

    def fits(fields: Fields) -> bool:
        try:
            return bool(WorkerSpec().card_from({"display_name": "any"} | fields))
        except InvalidInput:
            return False

    if not fits(told):
        config = {k: v for k, v in told.get("runtime_config", {}).items() if fits({"runtime_config": {k: v}})}
        told = {name: value for name, value in told.items() if fits({name: value})} | {"runtime_config": config}
    card = spec.card_from(told)
    if card is None and told and not spec.headless:
        raise InvalidInput("the model has no name")
    return card
