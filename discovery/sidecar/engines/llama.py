"""llama.cpp's llama-server.

`/metrics`, `/slots` and `/lora-adapters` go through its task queue, which wakes it and keeps it from falling
asleep. So the first two are read only while it drains, and the last once for each process.
"""

from pathlib import PurePath

from msgspec import Struct

from .client import total
from .openai import Engine, Facts, set_context_length

_QUEUES = "llamacpp:requests_processing", "llamacpp:requests_deferred"


class _Settings(Struct):
    n_ctx: int | None = None


class _Props(Struct):
    default_generation_settings: _Settings | None = None
    total_slots: int | None = None
    is_sleeping: bool = False
    endpoint_metrics: bool = False
    endpoint_slots: bool = False
    media_marker: str | None = None
    """Drawn at random when the server starts."""


class _Adapter(Struct):
    path: str


class _Slot(Struct):
    is_processing: bool


class LlamaServer(Engine):
    _adapters: tuple[str | None, list[str]] | None = None

    async def check(self) -> str:
        (await self.client.get("/health")).require_ok(unavailable="loading")
        asleep = (await self._props()).is_sleeping
        return "llama-server is asleep; a request sent to it directly wakes it" if asleep else ""

    async def facts(self) -> Facts:
        props = await self._props()
        facts = await super().facts()
        if props.default_generation_settings:
            set_context_length(facts.card, props.default_generation_settings.n_ctx)  # Of one slot.
        facts.card["runtime_config"]["max_num_seqs"] = props.total_slots
        if not props.is_sleeping and (self._adapters is None or self._adapters[0] != props.media_marker):
            loaded = (await self.client.get("/lora-adapters")).require_ok().parse(list[_Adapter])
            self._adapters = props.media_marker, [PurePath(each.path).stem for each in loaded]
        facts.process, facts.adapters = props.media_marker, self._adapters[1] if self._adapters else []
        facts.counts_requests = props.endpoint_metrics or props.endpoint_slots
        return facts

    async def in_flight(self) -> int | None:
        props = await self._props()
        if props.is_sleeping:
            return 0
        if props.endpoint_metrics and (samples := await self.client.metrics(*_QUEUES)):
            return total(samples, *_QUEUES)
        if props.endpoint_slots:
            return sum(slot.is_processing for slot in (await self.client.get("/slots")).require_ok().parse(list[_Slot]))
        return None

    async def _props(self) -> _Props:
        return (await self.client.get("/props")).require_ok(unavailable="loading").parse(_Props)
