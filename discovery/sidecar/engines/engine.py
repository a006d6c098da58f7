"""What every engine's module provides, and the rhythm in which it is asked."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import anyio
from msgspec import Struct

from ..._support.tasks import gather
from ..config import Fields
from .client import NO_SUCH_ROUTE, Client, NotReady, usable

T = TypeVar("T")


class Row(Struct):
    """One entry of `/v1/models`."""

    id: str = ""
    owned_by: str = ""
    root: str = ""
    parent: str = ""
    max_model_len: int | None = None
    aliases: list[str] = []
    status: Fields = {}


@dataclass
class Facts:
    """What an engine tells of itself."""

    cards: list[Fields] = field(default_factory=list)
    per_model: bool = False
    """Each card is a worker of its own. Otherwise there is at most one."""
    lists_all: bool = False
    """A request for a model that has no card would fail."""
    adapters: list[str] = field(default_factory=list)
    process: object = None
    """Anything that is different after a restart."""
    steps: float | None = None
    """A counter that only a restart makes fall."""
    counts_requests: bool = False
    asleep: str = ""
    """Why it takes no requests for now."""
    caveats: list[str] = field(default_factory=list)
    """What the sidecar can't see on this engine, and what would help."""


class Engine(ABC):
    """One engine process, as it is asked over HTTP. A new one is made whenever the engine has been away.

    `check` runs at every probe. `describe` and `prove_work` cost the engine more, so they run at every second one,
    and at every one while it is not known to serve. Nothing here may wake an engine that sleeps.
    """

    def __init__(self, client: Client, rows: list[Row]) -> None:
        self.client, self.rows = client, rows
        self._facts = Facts()
        self._in_doubt = self._due = True

    async def probe(self) -> Facts:
        """Raises `NotReady` if it is unwell."""
        in_doubt, self._in_doubt = self._in_doubt, True
        asleep = await self.check()
        if thorough := self._due or in_doubt or bool(asleep):
            await self.survey()
            asleep = asleep or await self.prove_work(in_doubt)
        self._in_doubt, self._due = bool(asleep), not thorough
        return replace(self._facts, asleep=asleep)

    @property
    def is_busy_and_can_pause(self) -> bool:
        """Then a pause costs requests for as long as it goes unseen, and it is glanced at between the probes."""
        return False

    async def glance(self) -> str:
        """As `check`, but it need only find a pause."""
        return await self.check()

    async def survey(self) -> Facts:
        """Its facts, with no check of its health."""
        self._facts = await self.describe()
        return self._facts

    @abstractmethod
    async def check(self) -> str:
        """Why it is asleep, or nothing. Raises `NotReady` if it is unwell."""

    @abstractmethod
    async def describe(self) -> Facts:
        """What can't be read just now stays as it was, and is no failure."""

    async def prove_work(self, in_doubt: bool) -> str:
        """As `check`, for an engine whose HTTP server can answer while the part that computes is hung."""
        return ""

    async def in_flight(self, was_idle: bool) -> int | None:
        """The requests that run or wait, on evidence that is newer than this call. Asked only while draining.

        None if the engine can't tell; `NotReady` if it didn't this time. With `was_idle`, the last answer was 0,
        and evidence that nothing has happened since will do.
        """
        return None

    async def refresh_rows(self) -> None:
        if (reply := await self.client.optional("/v1/models")) and (rows := rows_in(reply.json)):
            self.rows = rows

    async def has_route(self, path: str) -> bool | None:
        """For a route that takes POST, which a GET can find without using it."""
        with anyio.move_on_after(self.client.patience / 2):
            try:
                return {404: False, 405: True}.get((await self.client.get(path)).status)
            except NotReady:
                pass
        return None

    async def type_by_routes(self) -> str | None:
        """The card's `model_type`, if the engine has no route that generates text and one that does something else."""
        for path in "/v1/completions", "/v1/chat/completions":
            if await self.has_route(path) is not False:
                return None
        for model_type, path in POOLING_ROUTES.items():
            if await self.has_route(path):
                return model_type
        return None

    async def completes(self, path: str, request: Fields, headers: dict[str, str] | None = None) -> bool:
        """Send one small real request. False if the engine turned it away as busy or unfit, which proves nothing."""
        reply = await self.client.send("POST", path, request, headers)
        if reply.status >= 500 and reply.status not in (503, *NO_SUCH_ROUTE):
            raise NotReady("failing", f"a one-token request to {path} was answered with {reply.status}")
        if reply.ok and re.search(rb'"finish_reason": ?"abort"', reply.body):
            raise NotReady("failing", "it aborts new requests, as it does while it stops")
        return reply.ok

    async def either(self, answer: Callable[[], Awaitable[T]], look: Callable[[], Awaitable[T | None]]) -> T:
        """What `answer` gives, or else what repeated looks find first. With neither in time, the engine is hung."""
        outcomes: list[T | NotReady] = []

        async def keep_looking() -> T:
            while True:
                await anyio.sleep(self.client.patience / 16)
                if (found := await look()) is not None:
                    return found

        async def race(job: Callable[[], Awaitable[T]]) -> None:
            try:
                outcomes.append(await job())
            except NotReady as verdict:  # When the engine dies, both fail at once.
                outcomes.append(verdict)
            scope.cancel()

        with anyio.move_on_after(self.client.patience) as scope:
            await gather(partial(race, job) for job in (answer, keep_looking))
        for outcome in outcomes:
            if isinstance(outcome, NotReady):
                raise outcome
            return outcome
        raise NotReady("hung", f"it has made no progress for {self.client.patience:g} s, though it has a request")


POOLING_ROUTES = {"Embedding": "/v1/embeddings", "Classify": "/classify", "Rerank": "/rerank", "Pooling": "/pooling"}


def rows_in(document: object) -> list[Row] | None:
    """None if this is no list of models."""
    if not isinstance(document, dict) or not isinstance(data := document.get("data", 0) or [], list):
        return None
    return [row for each in data if (row := usable(each, Row)).id] if "data" in document else None


def card_of(rows: list[Row], model_type: str | None = None) -> Fields:
    """Of one model, from the rows that name it."""
    first = rows[0]
    aliases = sorted({name for row in rows for name in (row.id, *row.aliases)} - {first.id})
    card: Fields = {"display_name": first.id, "aliases": aliases, "runtime_config": {}}
    set_context_length(card, first.max_model_len)
    return card | ({"model_type": model_type} if model_type else {})


def one_model(rows: list[Row], model_type: str | None = None) -> Facts:
    """For an engine that serves one model, under several names and with adapters."""
    names = [row for row in rows if not row.parent] or rows[:1]
    return Facts([card_of(names, model_type)], adapters=[row.id for row in rows if row.parent and row is not names[0]])


def set_context_length(card: Fields, length: int | None) -> None:
    if length:
        card["context_length"] = card["runtime_config"]["context_length"] = length


def set_weight_version(card: Fields, version: str | None) -> None:
    if version:
        card["runtime_config"]["runtime_data"] = {"weight_version": version}
