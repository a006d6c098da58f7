"""One view, as the server's clients share it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from rollbook.discovery._support.latest import Latest

from ..sources.publisher import Publisher
from .encoder import Encoder

# In seconds. Writing to one subscriber takes about a fifth of its rest.
_REST_FOR_EACH, _SHORTEST_REST, _LONGEST_REST = 0.0003, 0.002, 0.03


class Feed:
    """A view, with what its subscribers share.

    A lone change is passed on at once. With many subscribers a rest follows, and the changes in it go out together.
    """

    def __init__(self, view: Publisher, heartbeat: float) -> None:
        self.view = view
        self.encoder = Encoder(view)
        self.pulse: Latest[object] = Latest(None)
        """Set after snapshots, and on each roll call and heartbeat."""
        self._heartbeat = heartbeat
        self._subscribers = 0
        self._is_resting = self._has_news = False

    async def run(self) -> None:
        calls = self.view.upstream.roll_call.reader()
        with self.view.listening(self._note):
            while True:
                with anyio.move_on_after(self._heartbeat):
                    await calls.next()
                self.pulse.set(None)

    @contextmanager
    def subscribed(self) -> Iterator[None]:
        self._subscribers += 1
        try:
            yield
        finally:
            self._subscribers -= 1

    def _note(self, _: object) -> None:
        self._has_news = True
        if not self._is_resting:
            self._pass_on()

    def _pass_on(self) -> None:
        rest = min(self._subscribers * _REST_FOR_EACH, _LONGEST_REST)
        self._is_resting = self._has_news and rest >= _SHORTEST_REST
        if self._is_resting:
            asyncio.get_running_loop().call_later(rest, self._pass_on)
        if self._has_news:
            self._has_news = False
            self.pulse.set(None)
