"""vLLM. Its role and its concurrency are not served, and have to come from flags.

Its HTTP server answers `/health` with 200 whatever the core is doing, and its gauges are set only when a step ends.
So the core is proved to work by steps that advance; or else by `/is_sleeping`, which the core answers itself; or
else by a forward pass, which is asked for only when there is a doubt.
"""

import re
from collections import deque

import anyio
from msgspec import Struct

from ..config import Fields
from .client import NO_SUCH_ROUTE, Client, NotReady, usable
from .engine import POOLING_ROUTES, Engine, Facts, Row, one_model, set_weight_version
from .metrics import Metrics
from .vllm_core import Core
from .vllm_gauges import CACHE, QUEUES, STARTED, STEPS, Gauges, Scrape

_ASLEEP = "vLLM is paused or asleep"
# `/v1/models` counts in vLLM's latency histogram, so where no route can change it, it is read only this seldom.
_ROWS_EVERY = 30
# With no sign of a request, a hang harms nobody, and a forward pass is asked for only this seldom.
_IDLE_PATIENCES = 4
# A count that no step has set for this many seconds may be left over from aborted requests.
_COUNT_KEEPS = 1.0


class _Answer(Struct):
    reason: str = ""
    version: str = ""


class Vllm(Engine):
    def __init__(self, client: Client, rows: list[Row]) -> None:
        super().__init__(client, rows)
        self._gauges = Gauges(client)
        self._core = Core(client, self._gauges)
        self._earlier = self._reading = self._counted = Scrape()
        self._counted_at = self._proved_at = 0.0
        self._recent_files = deque[float](maxlen=15)
        self._files_at_proof: float | None = None
        self._descriptions = 0
        self._model_type: str | None = None
        self._loads_adapters: bool | None = None
        self._is_checked = self._core_answers = False
        self._has_health_generate = self._takes_our_request = True

    async def check(self) -> str:
        self._is_checked, self._core_answers = True, await self._core.refresh()
        if not self._core_answers:
            (await self.client.get("/health")).require_ok()
        return self._why_asleep

    @property
    def is_busy_and_can_pause(self) -> bool:
        is_busy = bool(self._reading.requests) or self._reading.stepped_since(self._earlier)
        return is_busy and self._core.is_followed_by_counters and self._gauges.are_cheap

    async def glance(self) -> str:
        await self._core.refresh()
        return self._why_asleep

    async def describe(self) -> Facts:
        self._earlier, self._reading = self._reading, await self._gauges.read()
        if self._reading.files is not None:
            self._recent_files.append(self._reading.files)
        metrics = self._gauges.latest
        process = metrics.total(STARTED)
        if self._descriptions and process != self._facts.process:
            self.client.forget_routes()
            self._descriptions = 0
        if not self._descriptions:
            await self._learn_routes()
        if self._loads_adapters is not False or self._descriptions % _ROWS_EVERY == 0:
            await self.refresh_rows()
        if not self._is_checked:  # A path is probed in place of `check`.
            await self._core.refresh()
        self._descriptions += 1
        facts = one_model(self.rows, self._model_type)
        _add_cache(facts.cards[0], metrics)
        set_weight_version(facts.cards[0], self._core.weight_version)
        facts.process, facts.steps = process, metrics.total(STEPS)
        facts.counts_requests = metrics.total(*QUEUES) is not None
        facts.caveats = self._caveats(facts)
        return facts

    async def prove_work(self, in_doubt: bool) -> str:
        reading, now = self._reading, anyio.current_time()
        if self._gauge_says_asleep:
            return _ASLEEP
        # While it stops, it finishes the requests that it has, and aborts all new ones.
        in_doubt = not self._core_answers and (in_doubt or reading.aborted != self._earlier.aborted)
        if (reading.stepped_since(self._earlier) and not in_doubt) or (self._core_answers and not reading.requests):
            self._proved_at, self._files_at_proof = now, None
            return ""
        overdue = now - self._proved_at > _IDLE_PATIENCES * self.client.patience
        in_use = reading.requests or self._may_have_request(reading) or self._core.turns_requests_away
        if not (in_doubt or overdue or in_use):
            return ""

        async def answer() -> str:
            if reading.requests and await self._completes_request():  # `/health_generate` would only say "busy".
                return ""
            asleep = await self._health_generate()
            if asleep is None and not reading.requests:
                await self._completes_request()
            return asleep or ""

        async def look() -> str | None:
            latest = await self._gauges.read()
            queued = not (reading.activity or self._has_health_generate) and latest.answered != reading.answered
            return "" if latest.stepped_since(reading) or queued else await self.check() or None

        asleep = await self.either(answer, look)
        if not self._has_health_generate or reading.requests:
            self._reading = await self._gauges.read()  # So that our own step is not taken for another's.
        if reading.activity and reading.files is not None and reading.files == self._files_at_proof:
            self._recent_files.clear()  # Open through two proofs, and with no step, those connections are idle.
            self._recent_files.append(reading.files)
        self._proved_at, self._files_at_proof = anyio.current_time(), reading.files
        if self._core.is_followed_by_counters:
            await self._core.refresh(has_worked=True)
        return asleep or self._why_asleep

    async def in_flight(self, was_idle: bool) -> int | None:
        """The gauges say 0 throughout a first prefill. A request of our own ends with a step, which sets them."""
        if not self._facts.counts_requests:
            return None
        before, reading = self._counted, await self._read_count()
        if reading.stepped_since(before) or reading.requests != before.requests:
            self._counted, self._counted_at = reading, anyio.current_time()
        elif was_idle and not reading.requests and not self._may_have_request(reading):
            return 0
        if reading.requests and anyio.current_time() - self._counted_at < _COUNT_KEEPS:
            return reading.requests
        if await self.check() or self._gauge_says_asleep:
            return None  # The gauges miss the requests that came since, and ours could crash an old version.
        if not await self._completes_request():
            return reading.requests or None
        self._counted, self._counted_at = await self._read_count(), anyio.current_time()
        return self._counted.requests

    @property
    def _gauge_says_asleep(self) -> bool:
        """It is stale after a `/resume`, so it counts only where a proxy hides the routes that tell."""
        return not self._core.has_routes and self._gauges.say_asleep

    @property
    def _why_asleep(self) -> str:
        return _ASLEEP if self._core.is_asleep else ""

    def _may_have_request(self, reading: Scrape) -> bool:
        return reading.files is None or reading.files > min(self._recent_files, default=0)

    async def _read_count(self) -> Scrape:
        if (reading := await self._gauges.read()).requests is None:
            raise NotReady("failing", "/metrics gave no count")
        return reading

    async def _learn_routes(self) -> None:
        version = (await self.client.tells(_Answer, "/version") or _Answer()).version
        self._core.pause_is_sleep = [int(part) for part in re.findall(r"\d{1,9}", version)[:2]] >= [0, 33]
        self._model_type = await self.type_by_routes()
        self._loads_adapters = await self.has_route("/v1/load_lora_adapter")
        self._has_health_generate = True

    async def _health_generate(self) -> str | None:
        """As `check`, or None before 0.35."""
        if not self._has_health_generate:
            return None
        reply = await self.client.send("GET", f"/health_generate?timeout_s={2 * self.client.patience:g}")
        if reply.status in NO_SUCH_ROUTE:
            self._has_health_generate = False
            return None
        if reply.status == 503 and (reason := usable(reply.json, _Answer).reason):
            if reason == "sleeping":
                return _ASLEEP
            raise NotReady("failing", f"vLLM reports {reason[:40]!r}")
        reply.require_ok()
        return ""

    async def _completes_request(self) -> bool:
        """On each data-parallel rank, since each has gauges of its own."""
        request: Fields = {"model": self.rows[0].id}
        if self._model_type:
            path, request["input"] = POOLING_ROUTES["Embedding" if self._model_type == "Embedding" else "Pooling"], [1]
        else:
            path, request["prompt"], request["max_tokens"] = "/v1/completions", [1], 1
        ranks = sorted({each.labels.get("engine", "0") for each in self._gauges.latest.series(QUEUES[0])})
        for headers in [{"X-data-parallel-rank": rank} for rank in ranks] if len(ranks) > 1 else [{}]:
            self._takes_our_request = await self.completes(path, request, headers)
            if not self._takes_our_request:
                break
        return self._takes_our_request

    def _caveats(self, facts: Facts) -> list[str]:
        caveats = []
        if not facts.counts_requests:
            caveats.append("requests in flight and KV capacity: vLLM shows neither with --disable-log-stats")
        if not (self._core.has_routes or self._has_health_generate):
            if not self._takes_our_request:
                caveats.append("a hung core: this vLLM refuses a one-token request, and 0.35 would need none")
            elif not self._gauges.latest.series(STEPS):
                caveats.append("whether a full queue moves: that needs vLLM 0.35, or no --disable-log-stats")
        return caveats


def _add_cache(card: Fields, metrics: Metrics) -> None:
    """There is one series for each data-parallel rank, and its labels are text, "None" included."""
    if caches := [each.labels for each in metrics.series(CACHE)]:
        config = card["runtime_config"]
        ranks = config["data_parallel_size"] = len({labels.get("engine") for labels in caches})
        size, blocks = (re.fullmatch(r"\d{1,18}", caches[0].get(name, "")) for name in ("block_size", "num_gpu_blocks"))
        if size:
            card["kv_cache_block_size"] = int(size[0])
        if blocks:
            config["total_kv_blocks"] = int(blocks[0]) // ranks  # vLLM sums them, and a card has one rank's.
