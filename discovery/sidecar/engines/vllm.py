"""vLLM. Its role and its concurrency are not served, and have to come from flags."""

from collections.abc import Sequence

from msgspec import Struct
from prometheus_client.samples import Sample

from .client import NotReady, total
from .openai import Engine, Facts

_RUNNING, _WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
_STEPS = "vllm:iteration_tokens_total_count"
# A long prefill finishes no step, but fills the cache.
_ACTIVITY = _STEPS, "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"
_CACHE, _SLEEP, _STARTED = "vllm:cache_config_info", "vllm:engine_sleep_state", "process_start_time_seconds"


class _Refusal(Struct):
    reason: str = ""


class Vllm(Engine):
    _sees_hangs = False
    _described: Sequence[Sample] = ()

    async def check(self) -> str:
        before = await self.client.metrics(_SLEEP, *_ACTIVITY) or []
        if any(each.labels.get("sleep_state") == "awake" and not each.value for each in before):
            return "vLLM is asleep"
        # `/health` stays 200 when the engine is hung or asleep. The real check must give up before we do.
        health = await self.client.get(f"/health_generate?timeout_s={0.75 * self.client.patience:g}", "/health")
        self._sees_hangs = health.path == "/health_generate"
        if health.status == 503 and health.body.startswith(b"{"):
            reason = health.parse(_Refusal).reason
            if reason == "sleeping":
                return "vLLM is asleep"
            if reason == "probe_timeout" and _activity(await self.client.metrics(*_ACTIVITY) or []) != _activity(
                before
            ):
                return ""
            raise NotReady("failing", f"vLLM reports {reason[:40]!r}")
        health.require_ok()
        return ""

    async def facts(self) -> Facts:
        facts = await super().facts()
        fresh = await self.client.metrics(_RUNNING, _CACHE, _STARTED, *_ACTIVITY)
        samples = self._described = fresh or self._described  # One failed scrape must not change the card.
        # There is one series for each data-parallel rank, and its labels are text, "None" included.
        if caches := [each.labels for each in samples if each.name == _CACHE]:
            config = facts.card["runtime_config"]
            ranks = config["data_parallel_size"] = len({labels.get("engine") for labels in caches})
            if (size := caches[0].get("block_size", "")).isdecimal():
                facts.card["kv_cache_block_size"] = int(size)
            if (blocks := caches[0].get("num_gpu_blocks", "")).isdecimal():
                config["total_kv_blocks"] = int(blocks) // ranks  # vLLM sums them, and a card has one rank's.
        facts.process = next((each.value for each in samples if each.name == _STARTED), None)
        facts.counts_requests = any(each.name == _RUNNING for each in samples)
        facts.steps = total(samples, _STEPS)
        if fresh and not self._sees_hangs:
            facts.activity, facts.running = _activity(fresh) or None, total(fresh, _RUNNING)
        return facts

    async def in_flight(self) -> int | None:
        samples = await self.client.metrics(_RUNNING, _WAITING)
        return total(samples, _RUNNING, _WAITING) if samples else None


def _activity(samples: list[Sample]) -> list[float]:
    return [each.value for each in samples if each.name in _ACTIVITY]
