"""One view, as the server's clients share it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from rollbook.discovery._support.latest import Latest

from ..sources.publisher import Publisher
from .encoder import Encoder

# In seconds. Writing to one subscriber takes about a seventh of its rest. The longest keeps a change's lag under 50 ms.
_REST_FOR_EACH, _SHORTEST_REST, _LONGEST_REST = 0.0004, 0.0025, 0.04
_DELTA_BYTES_PER_SECOND = 4 << 20


class Feed:
    """A view, with what its subscribers share.

    A lone change is passed on at once. With many subscribers a rest follows, and the changes in it go out together.
    """

    def __init__(self, view: Publisher, heartbeat: float) -> None:
        self.view = view
        self.encoder = Encoder(view)
        self.pulse: Latest[object] = Latest(None)
        """Set after snapshots, and on each roll call and heartbeat. Its readers look at the view for what is new."""
        self._heartbeat = heartbeat
        self._subscribers = 0
        self._rest = 0.0
        self._is_resting = self._has_news = False
        self._passed_call = view.upstream.roll_call.value

    async def run(self) -> None:
        calls = self.view.upstream.roll_call.reader()
        with self.view.listening(self._note):
            while True:
                with anyio.move_on_after(self._heartbeat):
                    while await calls.next() == self._passed_call:
                        pass
                self._pulse()

    @contextmanager
    def subscribed(self) -> Iterator[None]:
        self._subscribers += 1
        try:
            yield
        finally:
            self._subscribers -= 1

    def pause_after(self, delta: bytes) -> float:
        """For one subscriber, where the rest is too short for a delta this large, as when a large group forms."""
        pause = len(delta) / _DELTA_BYTES_PER_SECOND
        return pause if pause > self._rest + _SHORTEST_REST else 0

    def _note(self, _: object) -> None:
        self._has_news = True
        if not self._is_resting:
            # The snapshot's roll call follows in this turn of the loop, and one write should carry both.
            self._is_resting = True
            asyncio.get_running_loop().call_soon(self._pass_on)

    def _pass_on(self) -> None:
        self._rest = min(self._subscribers * _REST_FOR_EACH, _LONGEST_REST)
        self._is_resting = self._has_news and self._rest >= _SHORTEST_REST
        if self._is_resting:
            asyncio.get_running_loop().call_later(self._rest, self._pass_on)
        if self._has_news:
            self._pulse()

    def _pulse(self) -> None:
        self._has_news, self._passed_call = False, self.view.upstream.roll_call.value
        self.pulse.set(None)
