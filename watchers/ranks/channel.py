"""Messages between a leader and its ranks: each once, in order, and never more than a window ahead."""

from typing import NamedTuple

from rollbook.discovery.errors import InvalidInput

from .peers import DATA, Peer, Peers

MAX_PAYLOAD_BYTES = 64 << 20
DEFAULT_TIMEOUT = 60.0


class Message(NamedTuple):
    """A payload, with the rank that sent it."""

    sender: int
    payload: bytes


class Channel:
    """The leader sends to every other member, and they send to the leader.

    A call that times out or is cancelled has sent or taken nothing.
    """

    def __init__(self, name: str, leader: int, window: int, others: list[Peer], peers: Peers) -> None:
        self.name, self.leader = name, leader
        self._window = window
        self._others = others
        self._turn = 0
        self._peers = peers

    async def send(self, payload: bytes, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Waits while a window's worth of earlier messages is unread."""
        if not isinstance(payload, bytes | bytearray | memoryview):
            raise InvalidInput(f"a payload must be bytes, not {type(payload).__name__}")
        frame = DATA + payload
        if len(frame) - 1 > MAX_PAYLOAD_BYTES:
            raise InvalidInput(f"the payload has {len(frame) - 1:,} bytes; the limit is {MAX_PAYLOAD_BYTES:,}")
        self._peers.check()
        await self._peers.wait(
            lambda: [peer for peer in self._others if peer.unread >= self._window or peer.has_left],
            timeout,
            f"to read from {self.name!r}",
        )
        for peer in self._others:
            peer.send(frame)

    async def flush(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Wait until everything that was sent has been read."""
        await self._peers.wait(
            lambda: [peer for peer in self._others if peer.unread], timeout, f"to read from {self.name!r}"
        )

    async def receive(self, timeout: float = DEFAULT_TIMEOUT) -> Message:
        """The next message. Those that arrived before a rank was lost are still given."""
        if not self._others:
            raise InvalidInput(f"the channel {self.name!r} has no other member to receive from")
        await self._peers.wait(
            lambda: [] if self.pending else self._others, timeout, f"to send on {self.name!r}", any_one=True
        )
        while True:  # In turn, so that a talkative rank can't starve the others.
            self._turn = (self._turn + 1) % len(self._others)
            if (peer := self._others[self._turn]).inbox:
                return Message(peer.rank, peer.take())

    @property
    def pending(self) -> int:
        """How many messages `receive` can give without waiting."""
        return sum(len(peer.inbox) for peer in self._others)
