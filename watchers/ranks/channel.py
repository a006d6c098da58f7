"""Messages between a leader and its ranks."""

from .exchange import Exchange, Message

DEFAULT_TIMEOUT = 60.0


class Channel:
    """The leader sends to every other member, and they send to the leader.

    A call that times out or is cancelled has sent or taken nothing.
    """

    def __init__(self, name: str, leader: int, exchange: Exchange) -> None:
        self.name, self.leader = name, leader
        self._exchange, self._peers = exchange, exchange.peers

    async def send(self, payload: bytes, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Waits while a window's worth of earlier messages is unread."""
        prepared = self._exchange.prepare(payload)
        await self._peers.wait(self._exchange.room, timeout)
        with self._peers.lock:
            self._exchange.send(prepared)

    async def flush(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Wait until everything that was sent has been read."""
        await self._peers.wait(self._exchange.all_read, timeout)

    async def receive(self, timeout: float = DEFAULT_TIMEOUT) -> Message:
        """The next message. Those that arrived before a rank was lost are still given."""
        await self._peers.wait(self._exchange.message, timeout)
        with self._peers.lock:
            return self._exchange.take()

    @property
    def pending(self) -> int:
        """How many messages `receive` can give without waiting."""
        return self._exchange.pending
