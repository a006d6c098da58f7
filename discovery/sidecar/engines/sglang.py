"""SGLang.

Its `/health` is never called: it generates a token, which marks a paused server unhealthy. `/server_info`
is answered by the schedulers themselves, so it shows a hang just as well.
"""

from typing import Any

from msgspec import Struct

from .client import total
from .openai import Engine, Facts

_QUEUES = tuple(
    f"sglang:num_{queue}_reqs"
    for queue in (
        "running",
        "queue",
        "grammar_queue",
        "prefill_bootstrap_queue",
        "prefill_inflight_queue",
        "decode_prealloc_queue",
        "decode_transfer_queue",
        "decode_host_receive_queue",
    )
)


class _Model(Struct):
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
    startup_time: Any = None
    internal_states: list[_Scheduler] = []


class SGLang(Engine):
    async def check(self) -> str:
        ready = await self.client.get("/ready")
        if ready.status == 503:
            return "SGLang answers but is not ready: it is paused, warming up, or failed a check of its own"
        if ready.status != 404:
            ready.require_ok()
        return ""

    async def facts(self) -> Facts:
        facts = await super().facts()
        model = (await self.client.get("/model_info", "/get_model_info")).require_ok().parse(_Model)
        server = await self._server()
        page = server.page_size or 1
        per_rank = server.internal_states[0].effective_max_running_requests_per_dp if server.internal_states else None
        config = facts.card["runtime_config"]
        config |= {
            "total_kv_blocks": server.max_total_num_tokens and server.max_total_num_tokens // page,
            "max_num_seqs": per_rank or server.max_running_requests,
            "max_num_batched_tokens": server.max_prefill_tokens,
            "data_parallel_size": server.dp_size or 1,
            "tool_call_parser": model.tool_call_parser,
            "reasoning_parser": model.reasoning_parser,
        }
        facts.card["kv_cache_block_size"] = page
        if model.weight_version:
            config["runtime_data"] = {"weight_version": model.weight_version}
        if (role := model.disaggregation_mode or server.disaggregation_mode) in ("prefill", "decode"):
            facts.card["worker_type"] = role
        if role == "prefill":
            config["disaggregated_endpoint"] = {"bootstrap_port": server.disaggregation_bootstrap_port}
        facts.process, facts.counts_requests = server.startup_time, server.enable_metrics
        return facts

    async def in_flight(self) -> int | None:
        samples = await self.client.metrics(*_QUEUES)
        # Series with a priority repeat what the one without holds.
        return (
            None if samples is None else total([each for each in samples if not each.labels.get("priority")], *_QUEUES)
        )

    async def _server(self) -> _Server:
        return (await self.client.get("/server_info", "/get_server_info")).require_ok().parse(_Server)
