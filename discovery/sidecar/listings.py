"""The workers of one engine: one, or one for each model where it serves several."""

from functools import partial

import anyio
from anyio.abc import TaskGroup, TaskStatus

from .._support.tasks import background, gather
from .._support.telemetry import log
from ..errors import InvalidInput
from ..etcd import Etcd
from ..format.records import State
from ..format.validation import worker_id
from ..registrar.registration import Registration, register
from .config import Fields, WorkerSpec
from .listing import SETTLE, Listing, is_held
from .monitor import Monitor

MAX_MODELS = 1000


class Listings:
    """Registers an engine at once, under its own id. Once it shows several models, each of them takes its place.

    A model's id follows from the engine's id and the model's name, so its marks apply again after a restart. A model
    that appears while all the engine's other workers are cordoned is not routable for as long as they stay so.
    """

    def __init__(self, etcd: Etcd, spec: WorkerSpec, url: str, monitor: Monitor) -> None:
        self._etcd, self._spec, self._url, self._monitor = etcd, spec, url, monitor
        self._listed: dict[str | None, Listing] = {}  # By model; None is the engine's own.
        self._own_model: str | None = None
        """What the engine served while it had one model. That keeps the engine's id."""
        monitor.is_held = lambda: bool(self._listed) and all(map(is_held, self.registrations))

    @property
    def registrations(self) -> list[Registration]:
        return [listing.me for listing in self._listed.values()]

    @property
    def state(self) -> State:
        """The engine's."""
        return self._monitor.standing.state

    async def published(self) -> None:
        for listing in list(self._listed.values()):
            await listing.published()

    async def run(self, task_status: TaskStatus[None]) -> None:
        """Has started once the engine is registered."""
        async with background() as tasks:
            await tasks.start(self._keep_listed, None, "")
            own_id = self._listed[None].me.id
            task_status.started()
            observations = self._monitor.seen.reader()
            while True:
                await self._add_models(tasks, own_id)
                await observations.next()

    def _told(self, model: str | None) -> Fields | None:
        """The card of a model, or of the engine's own worker. None if there is none to serve."""
        facts, given = self._monitor.seen.value.facts, self._spec.given_name
        if not facts.per_model:
            if model is None and facts.cards:
                self._own_model = facts.cards[0]["display_name"]
            return None if model else next(iter(facts.cards), {})
        if not given:
            told = next((card for card in facts.cards if (model or self._own_model) in _names(card)), None)
            return told or ({} if self._spec.headless else None)
        for card in facts.cards:
            if given.lower() in map(str.lower, _names(card)):  # Ollama ignores case.
                return card | {"aliases": sorted(_names(card) - {given})}
        return None if facts.lists_all and not self._spec.headless else {}

    async def _add_models(self, tasks: TaskGroup, own_id: str) -> None:
        facts = self._monitor.seen.value.facts
        if not facts.per_model or self._spec.given_name or self._spec.headless or self._monitor.standing.stopping:
            return
        if self._spec.group:
            raise InvalidInput(f"{self._url} serves several models, and a group has one; name it with --model")
        names = sorted({card["display_name"] for card in facts.cards} - {self._own_model})[:MAX_MODELS]
        others = self.registrations
        cordoned = others if all(map(is_held, others)) else []
        for name in names:
            if name not in self._listed:
                await tasks.start(self._keep_listed, name, worker_id(None, own_id, name), cordoned)

    async def _keep_listed(
        self, model: str | None, id: str, cordoned: list[Registration] | None = None, *, task_status: TaskStatus[None]
    ) -> None:
        spec, standing, card = self._spec, self._monitor.standing, self._spec.card_from({})
        async with (
            register(
                self._etcd,
                spec.endpoint,
                card,
                url=self._url,
                id=id or spec.id,
                ttl=spec.ttl,
                labels=spec.labels,
                weight=spec.weight,
                group=spec.group,
                taints=None if card else spec.early_taints,
                topology={} if card else spec.topology,
                state="starting" if model else standing.state,
                reason="" if model else standing.reason,
            ) as me,
            background() as tasks,
        ):
            log.info("registered %s%s%s", me.name, self._url and f" at {self._url}", f" for {model}" if model else "")
            listing = self._listed[model] = Listing(me, spec, self._monitor, partial(self._told, model))
            try:
                if cordoned:
                    listing.withhold("the other workers at this URL are cordoned")
                    tasks.start_soon(_release, listing, cordoned)
                tasks.start_soon(listing.run)
                task_status.started()
                await self._until_unneeded(model, listing)
            finally:
                del self._listed[model]

    async def _until_unneeded(self, model: str | None, listing: Listing) -> None:
        """The engine's own worker stays while it is the only one, and while its cordon stands for the models."""
        while True:
            await self._monitor.seen.until(lambda _: self._told(model) is None)
            await listing.published()
            if self._told(model) is None and len(self._listed) > 1 and (model or not is_held(listing.me)):
                return
            await anyio.sleep(min(self._spec.probe_interval, SETTLE))


def _names(card: Fields) -> set[str]:
    return {card["display_name"], *card["aliases"]}


async def _release(listing: Listing, cordoned: list[Registration]) -> None:
    async def wait(other: Registration) -> None:
        await other.wait_for(lambda _: not is_held(other) or other.status == "closed")
        if not is_held(other):
            listing.withhold("")

    await gather(partial(wait, other) for other in cordoned)
