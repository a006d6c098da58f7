"""What vLLM's `/metrics` shows. Its HTTP server answers that alone, whatever the core is doing."""

import re
from typing import NamedTuple

from .client import Client
from .metrics import Metrics

QUEUES = "vllm:num_requests_running", "vllm:num_requests_waiting"
STEPS, CACHE, STARTED = "vllm:iteration_tokens_total_count", "vllm:cache_config_info", "process_start_time_seconds"
# A chunk of a long prefill gives no token, but fills the cache.
_ACTIVITY = STEPS, "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"
_ANSWERED, _FINISHED = "http_requests_total", "vllm:request_success_total"
_SLEEP, _FILES = "vllm:engine_sleep_state", "process_open_fds"
_CONTROL_ROUTE = re.compile("pause|resume|sleep|wake|weight|checkpoint|collective_rpc")
_INFERENCE_ROUTE = re.compile("/v1/|generate|pooling|classify|score|rerank")


class Scrape(NamedTuple):
    """The load, by one scrape. None stands for a series that is not there."""

    requests: int | None = None
    activity: tuple[float, ...] = ()
    answered: float | None = None
    aborted: float | None = None
    files: float | None = None
    """Each connection is an open file, so this rises with a request that no step has shown yet."""

    def stepped_since(self, earlier: "Scrape") -> bool:
        return bool(self.activity and earlier.activity) and self.activity != earlier.activity


class Counters(NamedTuple):
    """The traces that a pause, a sleep or new weights leave, by one scrape."""

    controls: tuple[float, bool]
    """How many calls have ended on the routes that do such things, and what the sleep gauge says."""
    turned_away: float
    """Requests that were answered, less those that the core finished."""
    questions: float
    """Calls of `/is_sleeping`."""
    steps: float


class Gauges:
    """Asks for the wanted series by name, which costs vLLM a quarter of what the whole page does."""

    def __init__(self, client: Client) -> None:
        self.latest = Metrics(b"", ())
        """The last scrape by `read` that worked, so that a failed one doesn't change the card."""
        self.are_cheap = True
        """With several API servers, and in the Rust frontend, only the whole page has them all."""
        self._client = client

    @property
    def say_asleep(self) -> bool:
        return _is_asleep(self.latest)

    async def read(self) -> Scrape:
        metrics = await self._scrape(*QUEUES, *_ACTIVITY, CACHE, _SLEEP, _ANSWERED, STARTED, _FILES, _FINISHED)
        if metrics is None:
            return Scrape()
        self.latest, requests = metrics, metrics.total(*QUEUES)
        return Scrape(
            None if requests is None else int(requests),
            tuple(each.value for name in _ACTIVITY for each in metrics.series(name)),
            metrics.total(_ANSWERED, method="POST", status="2xx"),
            metrics.total(_FINISHED, finished_reason="abort"),
            metrics.total(_FILES),
        )

    async def counters(self) -> Counters | None:
        metrics = await self._scrape(_ANSWERED, _FINISHED, STEPS, _SLEEP)
        if metrics is None or (steps := metrics.total(STEPS)) is None:
            return None
        posts = [(each.labels.get("handler", ""), each) for each in metrics.series(_ANSWERED, method="POST")]
        controls = sum(each.value for route, each in posts if _CONTROL_ROUTE.search(route))
        answered = sum(each.value for route, each in posts if _INFERENCE_ROUTE.search(route))
        finished, questions = metrics.total(_FINISHED) or 0, metrics.total(_ANSWERED, handler="/is_sleeping") or 0
        return Counters((controls, _is_asleep(metrics)), answered - finished, questions, steps)

    async def _scrape(self, *names: str) -> Metrics | None:
        if self.are_cheap:
            reply = await self._client.optional("/metrics/?" + "&".join(f"name[]={name}" for name in names))
            if reply and b"\nvllm:" in reply.body:
                return Metrics(reply.body, names)
        metrics = await self._client.metrics(*names)
        self.are_cheap &= metrics is None
        return metrics


def _is_asleep(metrics: Metrics) -> bool:
    return not all(each.value for each in metrics.series(_SLEEP, sleep_state="awake"))
