"""SGLang.

`/server_info` is answered by the schedulers, so it shows when one hangs. Only a request passes through the
detokenizer too. `/health` would send one, but when that is held up by a pause or a long step, SGLang marks itself
unhealthy for good, and then drops its requests on SIGTERM. So the sidecar sends its own, and asks `/health` only to
see the warm-up of a version that has no `/ready`.
"""

from typing import Any

import anyio
from msgspec import Struct

from .client import Client, NotReady, usable
from .engine import Engine, Facts, Row, one_model, set_weight_version

_ACTIVE = "sglang:http_requests_active"
# `/ready` turns only a moment after the warm-up's request has ended.
_WARM_UP_ENDS_IN = 5.0
_WARMING_UP = "SGLang is warming up"
_NOT_READY = "SGLang is not ready: it is paused, is stopping, or has failed a check of its own"


class _Model(Struct):
    is_generation: bool = True
    weight_version: str | None = None
    disaggregation_mode: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None


class _Scheduler(Struct):
    effective_max_running_requests_per_dp: int | None = None


class _Server(Struct):
    """Only these fields are read, since the answer also holds the command line."""

    max_total_num_tokens: int | None = None
    max_running_requests: int | None = None
    max_prefill_tokens: int | None = None
    page_size: int | None = None
    dp_size: int | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int | None = None
    enable_metrics: bool = False
    enable_memory_saver: bool | None = None
    skip_server_warmup: bool = False
    startup_time: Any = None
    internal_states: list[_Scheduler] = []


class _Load(Struct):
    """What one scheduler last wrote of itself: after a prefill, every few steps, and all the time while idle."""

    timestamp: float
    num_running_reqs: int
    num_waiting_reqs: int
    num_total_tokens: int = 0
    total_prefill_uncached_tokens: int | None = None

    @property
    def requests(self) -> int:
        """One that has just been prefilled is in neither count, but holds tokens."""
        return self.num_running_reqs + self.num_waiting_reqs or int(self.num_total_tokens > 0)


class _Loads(Struct):
    loads: list[_Load] = []


class SGLang(Engine):
    def __init__(self, client: Client, rows: list[Row]) -> None:
        super().__init__(client, rows)
        self._model, self._server = _Model(), _Server()
        self._loads: list[_Load] = []
        self._has_ready = self._has_served = self._was_warming = False
        self._prefilled: object = None
        self._proved_at = self._warm_until = 0.0
        self._own_request = anyio.Lock()  # So that a count never includes it.

    async def check(self) -> str:
        ready = await self.client.offered("/ready")
        self._has_ready = ready is not None
        if ready is None and not self._has_served:
            (await self.client.get("/health")).require_ok(unavailable="loading")
        elif ready is None:
            (await self.client.get("/v1/models")).require_ok()
        elif ready.status != 503:
            ready.require_ok()
        elif not self._has_served and await self._is_warming_up():
            raise NotReady("loading", _WARMING_UP)
        else:
            return _NOT_READY
        self._has_served = True
        return ""

    @property
    def is_busy_and_can_pause(self) -> bool:
        return self._has_ready and any(each.requests for each in self._loads)

    async def describe(self) -> Facts:
        await self._ask_schedulers()
        await self.refresh_rows()
        model = self._model = await self.client.tells(_Model, "/model_info", "/get_model_info") or self._model
        self._loads = await self._read_loads() or self._loads
        server, facts = self._server, one_model(self.rows, None if model.is_generation else "Embedding")
        card, page = facts.cards[0], max(server.page_size or 1, 1)
        per_rank = server.internal_states[0].effective_max_running_requests_per_dp if server.internal_states else None
        config = card["runtime_config"]
        config |= {
            "total_kv_blocks": server.max_total_num_tokens and server.max_total_num_tokens // page,
            "max_num_seqs": per_rank or server.max_running_requests,
            "max_num_batched_tokens": server.max_prefill_tokens,
            "data_parallel_size": server.dp_size or 1,
            "tool_call_parser": model.tool_call_parser,
            "reasoning_parser": model.reasoning_parser,
        }
        card["kv_cache_block_size"] = page
        set_weight_version(card, model.weight_version)
        if self._role:
            card["worker_type"] = self._role
        if self._role == "prefill":
            config["disaggregated_endpoint"] = {"bootstrap_port": server.disaggregation_bootstrap_port}
        facts.process, facts.counts_requests = server.startup_time, bool(self._loads)
        facts.caveats = self._caveats()
        return facts

    async def prove_work(self, in_doubt: bool) -> str:
        def prefilled(loads: list[_Load]) -> object:
            return [each.total_prefill_uncached_tokens for each in loads]

        async def answer() -> str:
            request: dict[str, Any] = {"input_ids": [0], "log_metrics": False}
            if self._model.is_generation:
                request["sampling_params"] = {"max_new_tokens": 1, "temperature": 0}
            async with self._own_request:
                await self.completes("/generate" if self._model.is_generation else "/encode", request)
            self._prefilled, self._proved_at = prefilled(await self._read_loads()), anyio.current_time()
            return ""

        async def look() -> str | None:
            before, self._loads = self._loads, await self._read_loads() or self._loads
            queued = _all_newer(self._loads, before) and any(each.num_waiting_reqs for each in self._loads)
            return await self.check() or ("" if queued else None)

        if self._why_no_request() or (not in_doubt and any(each.num_waiting_reqs for each in self._loads)):
            return ""  # Ours would only queue up behind the others.
        in_use = prefilled(self._loads) != self._prefilled or any(each.requests for each in self._loads)
        if in_doubt or in_use or anyio.current_time() - self._proved_at > self.client.patience:
            return await self.either(answer, look)
        return ""

    async def in_flight(self, was_idle: bool) -> int | None:
        """The `num_*_reqs` gauges are of no use here: they are set only every 40 steps."""
        first: list[_Load] = []
        while self._loads:
            async with self._own_request:
                metrics = await self.client.metrics(_ACTIVE) if self._server.enable_metrics else None
                loads = await self._read_loads()
            active = None
            if metrics and metrics.series(_ACTIVE):
                active = int(metrics.total(_ACTIVE, method="POST") or 0)  # A series appears with its first request.
            if count := max(active or 0, sum(each.requests for each in loads)):
                return count
            if not loads:
                raise NotReady("failing", "/v1/loads gave no answer")
            if first and _all_newer(loads, first):
                return 0
            if first and await self.check():  # A pause holds requests where the scheduler doesn't see them.
                return active
            await anyio.sleep(0.1 if first else 0.01)
            first = first or loads
        return None

    @property
    def _role(self) -> str | None:
        mode = self._model.disaggregation_mode or self._server.disaggregation_mode
        return mode if mode in ("prefill", "decode") else None

    async def _ask_schedulers(self) -> None:
        reply = await self.client.offered("/server_info", "/get_server_info")
        if reply and reply.ok and isinstance(document := reply.json, dict):
            self._server = usable(document, _Server)

    async def _read_loads(self) -> list[_Load]:
        return (await self.client.tells(_Loads, "/v1/loads?include=core") or _Loads()).loads

    async def _is_warming_up(self) -> bool:
        """`/ready` doesn't tell that from a pause. But until the warm-up's request, nothing has been prefilled."""
        if not self._was_warming:
            await self._ask_schedulers()
        loads = await self._read_loads()
        untouched = not any(each.total_prefill_uncached_tokens for each in loads)
        working = self._was_warming and any(each.requests for each in loads)
        self._was_warming = bool(loads) and not self._server.skip_server_warmup and (untouched or working)
        if self._was_warming:
            self._warm_until = anyio.current_time() + _WARM_UP_ENDS_IN
        return anyio.current_time() < self._warm_until

    def _why_no_request(self) -> str:
        if not (self._has_ready and self._loads):
            return "that needs SGLang 0.5.20"
        if self._server.enable_memory_saver is not False:
            return "with --enable-memory-saver, a request could crash an engine that has released its memory"
        return "a request to one half of a prefill and decode pair would not end" if self._role else ""

    def _caveats(self) -> list[str]:
        caveats = []
        if not self._has_ready:
            caveats.append("a pause: that needs SGLang 0.5.20")
        if why := self._why_no_request():
            caveats.append(f"a hung detokenizer: {why}")
        if self._server.enable_memory_saver:
            caveats.append("released memory: call /pause_generation before /release_memory_occupation")
        if not self._loads:
            caveats.append("requests in flight: this SGLang has no /v1/loads")
        elif not self._server.enable_metrics:
            caveats.append("requests that a pause holds: start SGLang with --enable-metrics")
        return caveats


def _all_newer(loads: list[_Load], earlier: list[_Load]) -> bool:
    return len(loads) == len(earlier) and all(a.timestamp != b.timestamp for a, b in zip(loads, earlier, strict=True))
