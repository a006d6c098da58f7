"""The narrowed views that proxies poll, kept between their polls."""

import anyio

from ..fleet.selector import Selector
from .feed import Feed
from .hub import Hub

# Making a view holds the event loop for about 10 ms for each 1,000 workers. A smaller one is made for each request.
_LEAST_WORKERS = 500
_MOST_KEPT = 16
# Over two of Prometheus's default intervals.
_KEPT_FOR = 150.0


class KeptFeeds:
    """A kept view follows each change, and keeps its last rendering. Past the limit, a view is just not kept."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._kept: dict[tuple[str, Selector], anyio.CancelScope] = {}

    def keep(self, feed: Feed, scope: str, where: Selector) -> None:
        """`feed` is the open one of this scope and selector."""
        key = scope, where
        if key not in self._kept:
            if len(feed.view.current.workers) < _LEAST_WORKERS or len(self._kept) >= _MOST_KEPT:
                return
            self._kept[key] = anyio.CancelScope()
            self._hub.services.tasks.start_soon(self._hold, key)
        self._kept[key].deadline = anyio.current_time() + _KEPT_FOR

    async def _hold(self, key: tuple[str, Selector]) -> None:
        with self._kept[key]:
            async with self._hub.feed(*key):
                await anyio.sleep_forever()
        del self._kept[key]
