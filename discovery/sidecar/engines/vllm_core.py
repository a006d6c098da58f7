"""What only vLLM's core can tell: whether it is paused or asleep, and the version of its weights."""

import anyio
from msgspec import Struct

from .client import Client, usable
from .vllm_gauges import Counters, Gauges

# In parts of the hang timeout: the pause between two questions that failed requests prompt, and the longest pause.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1 / 8, 4


class _Answer(Struct):
    is_sleeping: bool = False
    is_paused: bool = False
    weight_version: str = ""


class Core:
    """Asks the core as seldom as will do, since vLLM never exits if its core dies with such a question open.

    The HTTP server's counters show each call that could have changed the answer, so a question follows those.
    A core that has just been seen to work is also asked when requests are turned away, and after a long time. Where
    the counters are missing, or have failed to foretell an answer, it is asked at every probe.
    """

    def __init__(self, client: Client, gauges: Gauges) -> None:
        self.has_routes = False
        """Only development mode has them, and without them there is no pause or sleep."""
        self.is_asleep = False
        self.weight_version = ""
        self.pause_is_sleep = False
        """From 0.33 on. An older vLLM that sleeps crashes on a request, so it is always asked."""
        self._client, self._gauges = client, gauges
        self._then: Counters | None = None  # Just before the last question.
        self._latest: Counters | None = None
        self._fewest_turned_away = self._asked_at = 0.0
        self._was_foretold = True

    @property
    def is_followed_by_counters(self) -> bool:
        """They must have counted our own last question."""
        then, latest = self._then, self._latest
        return bool(then and latest and latest.questions > then.questions) and self._was_foretold

    @property
    def turns_requests_away(self) -> bool:
        """Or their clients gave up. A pause that waits for the running requests leaves no other trace."""
        rested = self._silence > _SHORTEST_PAUSE
        return rested and self._latest is not None and self._latest.turned_away > self._fewest_turned_away

    async def refresh(self, has_worked: bool = False) -> bool:
        """Whether the core was asked, and answered. `has_worked` if it has proved so a moment ago."""
        if not await self._may_have_changed(has_worked):
            return False
        counters, before = self._latest, (self.is_asleep, self.weight_version)
        sleeping = await self._ask("/is_sleeping")
        paused = None if self.pause_is_sleep else await self._ask("/is_paused")
        # Data-parallel ranks that differ give an error, and then no version is true.
        weights = await self._client.offered("/weight_info")
        self.has_routes = sleeping is not None
        self.is_asleep = bool((sleeping and sleeping.is_sleeping) or (paused and paused.is_paused))
        self.weight_version = usable(weights.json, _Answer).weight_version if weights and weights.ok else ""
        if not (counters and self._then):
            self._was_foretold = not self.is_asleep or bool(counters and any(counters.controls))
        elif counters.controls != self._then.controls:
            self._was_foretold = True
        elif (self.is_asleep, self.weight_version) != before:
            self._was_foretold = False  # A program that holds the engine may call it with no HTTP.
        self._then, self._asked_at = counters, anyio.current_time()
        self._fewest_turned_away = counters.turned_away if counters else 0
        return self.has_routes

    async def _may_have_changed(self, has_worked: bool) -> bool:
        earlier = self._latest
        self._latest = latest = await self._gauges.counters() if self.has_routes and self.pause_is_sleep else None
        if not (latest and self._then and self.is_followed_by_counters) or latest.controls != self._then.controls:
            return True
        self._fewest_turned_away = min(self._fewest_turned_away, latest.turned_away)
        has_worked |= earlier is not None and latest.steps != earlier.steps
        return has_worked and (self.is_asleep or self.turns_requests_away or self._silence > _LONGEST_PAUSE)

    @property
    def _silence(self) -> float:
        return (anyio.current_time() - self._asked_at) / self._client.patience

    async def _ask(self, path: str) -> _Answer | None:
        """None if the route is missing, or a proxy keeps it from us."""
        reply = await self._client.offered(path)
        return usable(reply.require_ok().json, _Answer) if reply and reply.status not in (401, 403) else None
