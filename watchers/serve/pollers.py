"""The proxies that poll a routing feed, as frontends."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web
from msgspec.structs import replace

from rollbook.discovery._support.timing import Timing
from rollbook.discovery.format.frontends import MAX_NAME, Frontend

from .admission import Busy
from .clients import Clients

_MOST_POLLERS = 10_000


@dataclass(eq=False)
class _Poller:
    frontend: Frontend
    connection: asyncio.BaseTransport | None
    fetched: int = 0
    """The roll call that its last answer reflected."""
    polled_at: float | None = None
    interval: float = 0
    timer: asyncio.TimerHandle | None = None

    def fetch(self, roll_call: int) -> None:
        self.fetched = roll_call

    @property
    def has_hung_up(self) -> bool:
        return self.connection is None or self.connection.is_closing()


class Pollers:
    """A poller has applied an answer by its next poll. It is known by its address, URL, user agent and connection.

    One that asks only once, as `curl` does, is unlisted, and forgotten once it has hung up: till then it may be a
    proxy that polls seldom. One that has polled and then stops has fallen silent.
    """

    def __init__(self, clients: Clients, timing: Timing) -> None:
        self._clients, self._timing = clients, timing
        self._alike: dict[tuple[str, str, str], list[_Poller]] = {}
        self._count = 0

    def polled(self, request: web.Request, scope: str) -> Callable[[int], None] | None:
        """Gives a function to call with the roll call that the answer reflects, if there is to be an answer."""
        if request.method != "GET" or "Sec-Fetch-Dest" in request.headers:  # The header is a browser's.
            return None
        loop = asyncio.get_running_loop()
        key = request.remote or "", request.raw_path, request.headers.get("User-Agent", "")
        poller = self._find(key, request.transport, scope)
        poller.connection, poller.frontend = request.transport, replace(poller.frontend, applied=poller.fetched)
        if poller.timer and poller.polled_at is not None:
            poller.timer.cancel()
            poller.interval = max(loop.time() - poller.polled_at, poller.interval / 2)
        poller.polled_at = loop.time()
        patience = max(self._timing.second_poll, poller.interval and 2 * poller.interval + self._timing.ping_timeout)
        poller.timer = loop.call_later(patience, self._miss, key, poller)
        self._clients.put(poller.frontend)
        return poller.fetch

    def _find(self, key: tuple[str, str, str], connection: asyncio.BaseTransport | None, scope: str) -> _Poller:
        alike = self._alike.get(key, [])
        same = [each for each in alike if each.connection is connection]
        hung_up = [each for each in alike if each.has_hung_up]
        if found := same or hung_up:
            return found[0]
        if self._count >= _MOST_POLLERS:
            raise Busy(f"this server has reached its limit of {_MOST_POLLERS:,} pollers")
        host, _, agent = key
        name = agent.encode(errors="replace").decode()[:MAX_NAME]
        poller = _Poller(Frontend(id=self._clients.new_id(), kind="poller", host=host, name=name, scope=scope), None)
        self._alike.setdefault(key, []).append(poller)
        self._count += 1
        return poller

    def _miss(self, key: tuple[str, str, str], poller: _Poller) -> None:
        if poller.interval:
            self._clients.lose(poller.frontend)
        else:
            self._clients.remove(poller.frontend.id)
        self._forget(key, poller)

    def _forget(self, key: tuple[str, str, str], poller: _Poller) -> None:
        if not poller.has_hung_up:
            poller.timer = asyncio.get_running_loop().call_later(self._timing.second_poll, self._forget, key, poller)
            return
        self._count -= 1
        self._alike[key].remove(poller)
        if not self._alike[key]:
            del self._alike[key]
