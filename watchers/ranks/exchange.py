"""The rules of a channel and of the barrier, for the async interface and the blocking one alike.

Each call is a `Need` to wait for, and then a step that never waits. So one that times out or is cancelled has done
nothing. Steps run under the peers' lock.
"""

from typing import NamedTuple

from rollbook.discovery.errors import InvalidInput

from .peers import DATA, Need, Peer, Peers
from .stream import MAX_PAYLOAD_BYTES, frame

_BYTES = bytes, bytearray, memoryview


class Message(NamedTuple):
    """A payload, with the rank that sent it."""

    sender: int
    payload: bytes


class Exchange:
    """One rank's end of a channel: each message once, in order, and never more than a window ahead."""

    def __init__(self, name: str, window: int, others: list[Peer], peers: Peers) -> None:
        self.peers = peers
        self._name, self._others, self._turn = name, others, 0
        reading = f"to read from {name!r}"
        self.room = Need(lambda: [peer for peer in others if peer.unread >= window or peer.has_left], reading)
        self.all_read = Need(lambda: [peer for peer in others if peer.unread], reading)
        self.message = Need(self._silent, f"to send on {name!r}", any_one=True)

    @property
    def pending(self) -> int:
        return sum(len(peer.inbox) for peer in self._others)

    def prepare(self, payload: bytes) -> bytes:
        """The frame to give to `send`. It is a copy, so the caller may reuse its buffer."""
        if not isinstance(payload, _BYTES):
            raise InvalidInput(f"a payload must be bytes, not {type(payload).__name__}")
        if len(payload := bytes(payload)) > MAX_PAYLOAD_BYTES:
            raise InvalidInput(f"the payload has {len(payload):,} bytes; the limit is {MAX_PAYLOAD_BYTES:,}")
        self.peers.check()
        return frame(DATA, payload)

    def send(self, prepared: bytes) -> None:
        for peer in self._others:
            peer.send(prepared)

    def take(self) -> Message:
        if not self._others:
            raise InvalidInput(f"the channel {self._name!r} has no other member to receive from")
        while True:  # In turn, so that a talkative rank can't starve the others.
            self._turn = (self._turn + 1) % len(self._others)
            if (peer := self._others[self._turn]).inbox:
                return Message(peer.rank, peer.take())

    def _silent(self) -> list[Peer]:
        for peer in self._others:
            if peer.inbox:
                return []
        return self._others


class Barrier:
    """Each rank tells rank 0 that it has come, and rank 0 answers when all have."""

    def __init__(self, leads: bool, others: list[Peer]) -> None:
        self._leads, self._others = leads, others
        self._has_entered = False
        self.everyone = Need(lambda: [peer for peer in others if not peer.inbox], "at the barrier")

    def enter(self) -> None:
        """Counts once, however many waits time out before `leave`."""
        if not (self._leads or self._has_entered):
            self._others[0].post(DATA)
        self._has_entered = True

    def leave(self) -> None:
        self._has_entered = False
        for peer in self._others:
            peer.inbox.popleft()
            if self._leads:
                peer.post(DATA)
