"""vLLM. Its role and its concurrency are not served, and have to come from flags."""

from msgspec import Struct

from .client import NotReady, total
from .openai import Engine, Facts

_RUNNING, _WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
_STEPS = "vllm:iteration_tokens_total_count"
_CACHE, _SLEEP, _STARTED = "vllm:cache_config_info", "vllm:engine_sleep_state", "process_start_time_seconds"


class _Refusal(Struct):
    reason: str = ""


class Vllm(Engine):
    async def check(self) -> str:
        samples = await self.client.metrics(_SLEEP, _STEPS) or []
        if any(each.labels.get("sleep_state") == "awake" and not each.value for each in samples):
            return "vLLM is asleep"
        steps = total(samples, _STEPS)
        # `/health` stays 200 when the engine is hung or asleep.
        health = await self.client.get("/health_generate", "/health")
        if health.status == 503 and health.body.startswith(b"{"):
            reason = health.parse(_Refusal).reason
            if reason == "sleeping":
                return "vLLM is asleep"
            if reason == "probe_timeout" and total(await self.client.metrics(_STEPS) or [], _STEPS) > steps:
                return ""
            raise NotReady("failing", f"vLLM reports {reason[:40]!r}")
        health.require_ok()
        return ""

    async def facts(self) -> Facts:
        facts = await super().facts()
        samples = await self.client.metrics(_RUNNING, _STEPS, _CACHE, _STARTED) or []
        # There is one series for each data-parallel rank, and its labels are text, "None" included.
        if caches := [each.labels for each in samples if each.name == _CACHE]:
            config = facts.card["runtime_config"]
            config["data_parallel_size"] = len({labels.get("engine") for labels in caches})
            if (size := caches[0].get("block_size", "")).isdecimal():
                facts.card["kv_cache_block_size"] = int(size)
            if (blocks := caches[0].get("num_gpu_blocks", "")).isdecimal():
                config["total_kv_blocks"] = int(blocks)
        facts.process = next((each.value for each in samples if each.name == _STARTED), None)
        if any(each.name == _RUNNING for each in samples):
            facts.counts_requests, facts.running = True, total(samples, _RUNNING)
            facts.steps = total(samples, _STEPS) if any(each.name == _STEPS for each in samples) else None
        return facts

    async def in_flight(self) -> int | None:
        samples = await self.client.metrics(_RUNNING, _WAITING)
        return total(samples, _RUNNING, _WAITING) if samples else None
