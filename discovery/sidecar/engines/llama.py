"""llama.cpp's llama-server.

`/metrics` and `/slots` go through its task queue, which wakes it and keeps it from falling asleep, so they are read
only while it drains. Asleep, it is still ready: a request wakes it. It has no adapters to advertise, since it ignores
a request's `model` and applies each adapter by its scale.
"""

import re
from contextlib import suppress
from itertools import pairwise

import anyio
import msgspec
from msgspec import Struct

from ..._support.addresses import socket_address
from ..config import Fields
from ..local_engine import LocalEngine
from .client import NotReady, usable
from .engine import Engine, Facts, Row, card_of, one_model, set_context_length
from .openai import UNCOUNTED, UNPROVED

_QUEUES = "llamacpp:requests_processing", "llamacpp:requests_deferred"


class _Settings(Struct):
    n_ctx: int | None = None


class _Props(Struct):
    default_generation_settings: _Settings | None = None
    total_slots: int | None = None
    is_sleeping: bool | None = None
    endpoint_metrics: bool = False
    endpoint_slots: bool = False
    media_marker: str | None = None
    """Drawn at random when the server starts."""
    role: str = ""
    models_autoload: bool = True


class _Slot(Struct):
    is_processing: bool


class _Status(Struct):
    """Of one of a router's models."""

    value: str = ""
    args: list[str] = []


class LlamaServer(Engine):
    _props = _Props()
    _model_type: str | None = None
    _typed = _has_looked = _has_flags = _wants_key = False

    async def check(self) -> str:
        (await self.client.get("/health")).require_ok(unavailable="loading")
        return ""

    async def describe(self) -> Facts:
        props = self._props = await self.client.tells(_Props, "/props") or self._props
        await self.refresh_rows()
        if props.role == "router" or self.rows[0].status:
            cards = [card for row in self.rows if (card := _routed_card(row, props.models_autoload))]
            return Facts(cards, per_model=True, lists_all=True, caveats=[UNCOUNTED, UNPROVED])
        if not self._typed:
            await (self._read_type() if props.is_sleeping else self._find_type())
        facts = one_model(self.rows, self._model_type)
        if props.default_generation_settings:
            set_context_length(facts.cards[0], props.default_generation_settings.n_ctx)  # Of one slot.
        facts.cards[0]["runtime_config"]["max_num_seqs"] = props.total_slots
        facts.process, facts.counts_requests = props.media_marker, props.endpoint_metrics or props.endpoint_slots
        facts.caveats = self._caveats(facts)
        return facts

    async def in_flight(self, was_idle: bool) -> int | None:
        props = usable((await self.client.get("/props")).require_ok().json, _Props)
        if props.is_sleeping:  # It says so also while a request is waking it.
            return None
        metrics = await self.client.metrics(*_QUEUES) if props.endpoint_metrics else None
        if metrics and (count := metrics.total(*_QUEUES)) is not None:
            return int(count)
        if props.endpoint_slots:
            with suppress(msgspec.ValidationError):
                slots = msgspec.convert((await self.client.get("/slots")).require_ok().json, list[_Slot])
                return sum(slot.is_processing for slot in slots) if slots else None
        return None

    def _caveats(self, facts: Facts) -> list[str]:
        if self._wants_key:
            return [UNPROVED, "its type, its capacity and requests in flight: check ROLLBOOK_ENGINE_API_KEY"]
        caveats = [UNPROVED]
        if not facts.counts_requests:
            caveats.append(f"{UNCOUNTED} without --metrics or --slots")
        if self._props.is_sleeping and not (self._typed or self._has_flags):
            caveats.append("its type, until a request wakes it: if it serves no chat, give model_type with --card")
        return caveats

    async def _read_type(self) -> None:
        """Asleep, it tells that on no route. But on this host, its flags can be seen."""
        if not self._has_looked:
            self._has_looked = True
            if settings := await LocalEngine(*socket_address(self.client.url)).settings("llama-server"):
                self._model_type, self._has_flags = _type_by_flags(*settings), True

    async def _find_type(self) -> None:
        """It has every route, and answers an empty request with 501 on those that its flags have not turned on."""
        with anyio.move_on_after(self.client.patience / 2), suppress(NotReady):
            status = (await self.client.send("POST", "/v1/embeddings", {})).status
            self._wants_key = status == 401
            self._model_type = None if status == 501 else self._model_type
            if status == 400:
                reranks = (await self.client.send("POST", "/v1/rerank", {})).status == 400
                self._model_type = "Rerank" if reranks else "Embedding"
            self._typed = True


def _routed_card(row: Row, autoload: bool) -> Fields | None:
    """None for a model that a request would not get loaded."""
    status = usable(row.status, _Status)
    if not autoload and status.value not in ("loaded", "sleeping"):
        return None
    return card_of([row], _type_by_flags(status.args, {}))


def _type_by_flags(arguments: list[str], variables: dict[str, str]) -> str | None:
    def is_on(flag: str, variable: str) -> bool:
        is_set = variables.get(f"LLAMA_ARG_{variable}", "") in ("1", "true", "on", "enabled")
        return is_set or any(re.fullmatch(flag, each) for each in arguments)

    if is_on("--rerank(ing)?", "RERANKING"):
        return "Rerank"
    if not is_on("--embeddings?|--embd-.*-default", "EMBEDDINGS"):
        return None
    pooling = dict(pairwise(arguments)).get("--pooling", variables.get("LLAMA_ARG_POOLING"))
    return "Rerank" if pooling == "rank" else "Embedding"
