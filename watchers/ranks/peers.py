"""The other ranks as one rank sees them: what each has sent, who has left or is lost, and waiting for them."""

import ssl
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from rollbook.discovery._support.prose import first_few
from rollbook.discovery.errors import Closed, RollbookError

from .heartbeats import Heartbeats
from .poller import Poller
from .stream import FrameStream, frame

DATA, READ, LOST, BYE = b"D", b"R", b"L", b"B"
_READ_FRAME = frame(READ)
HEARTBEATS = None
"""In place of a channel's name, for the connection that carries heartbeats."""


class RankLost(RollbookError, ConnectionError):
    """A rank died, or left while it was needed. The group's streams can't be used again."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank


class RankTimeout(RollbookError, TimeoutError):
    """A wait ran out. Nothing is lost, and it can be tried again."""


class Need(NamedTuple):
    """What a call waits for. It is met when no peer blocks it."""

    blockers: Callable[[], list["Peer"]]
    purpose: str
    any_one: bool = False
    """A single blocker that is still there may yet meet it."""


class Peers:
    """All of one rank's streams. The first loss is final, and every rank that is connected is told of it.

    Change a peer only under `lock`, since blocking callers work on their own threads.
    """

    def __init__(self, group: str, poller: Poller, silence: float) -> None:
        self.group = group
        self.failure: RankLost | None = None
        self.closed = False
        self.left: set[int] = set()
        self.by_channel: dict[tuple[str, int], Peer] = {}
        self.poller, self.lock = poller, poller.lock
        self.heartbeats = Heartbeats(silence, self._cut_off)

    def get(self, channel: str, rank: int) -> "Peer":
        with self.lock:
            if (channel, rank) not in self.by_channel:
                self.by_channel[channel, rank] = Peer(self, rank)
            return self.by_channel[channel, rank]

    def has_attached(self, channel: str | None, rank: int) -> bool:
        return channel is not HEARTBEATS and self.get(channel, rank).attached

    def attach(self, channel: str | None, rank: int, sock: ssl.SSLSocket) -> None:
        """Takes the socket over."""
        if channel is HEARTBEATS:
            self.heartbeats.add(rank, sock)
            return
        with self.lock:
            (peer := self.get(channel, rank)).attached = True
            peer.stream.open(sock)
            self.poller.notify()

    def lose(self, rank: int, how: str) -> RankLost:
        return self.fail(RankLost(rank, f"rank {rank} of {self.group} {how}"))

    def fail(self, failure: RankLost) -> RankLost:
        with self.lock:
            if self.failure is None:
                self.failure = failure
                for peer in self.by_channel.values():
                    peer.post(LOST, f"{failure.rank} {failure}".encode())
                self.poller.notify()
            return RankLost(self.failure.rank, str(self.failure))

    def check(self) -> None:
        if self.failure:
            raise self.fail(self.failure)
        if self.closed:
            raise Closed(f"this rank has left {self.group}")

    async def wait(self, need: Need, timeout: float) -> None:
        if need.blockers():
            await self.poller.until(partial(self.is_decided, need), timeout)
            self.require(need, timeout)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for peer in self.by_channel.values():
                peer.stream.end()
        self.poller.close()
        self.heartbeats.close()

    def is_decided(self, need: Need) -> bool:
        """Whether it is met, or never will be."""
        blockers = need.blockers()
        return bool(not blockers or self.failure or self.closed or (self.left and _missed(need, blockers)))

    def require(self, need: Need, timeout: float) -> None:
        """After a wait: raises the reason, if it is not met."""
        if blockers := need.blockers():
            self.check()
            if gone := _missed(need, blockers):
                raise self.lose(gone[0].rank, f"left, and was needed {need.purpose}")
            late = named(peer.rank for peer in blockers)
            raise RankTimeout(f"waited {timeout:g} s for {late} of {self.group} {need.purpose}")

    def _cut_off(self, rank: int) -> None:
        with self.lock:
            for peer in self.by_channel.values():
                if peer.rank == rank:
                    peer.stream.end()
            self.poller.notify()


class Peer:
    """Another rank, on one channel. If its stream ends without a goodbye, it is lost."""

    def __init__(self, peers: Peers, rank: int) -> None:
        self.rank = rank
        self.attached = self.ended = False
        self.inbox: deque[bytes] = deque()
        self.unread = 0
        """Messages sent to the peer that it has not read."""
        self.stream = FrameStream(peers.poller, self._on_frame, self._on_end)
        self._peers = peers

    @property
    def has_left(self) -> bool:
        return self.ended or (not self.attached and self.rank in self._peers.left)

    @property
    def is_owed_a_goodbye(self) -> bool:
        return not self.has_left and (self.attached or (self.unread > 0 and not self._peers.failure))

    def post(self, kind: bytes, payload: bytes = b"") -> None:
        self.stream.write(frame(kind, payload))

    def send(self, data_frame: bytes) -> None:
        self.unread += 1
        self.stream.write(data_frame)

    def take(self) -> bytes:
        self.stream.write(_READ_FRAME)
        return self.inbox.popleft()

    def _on_frame(self, kind: bytes, payload: bytes) -> None:
        if kind == DATA:
            self.inbox.append(payload)
        elif kind == READ:
            self.unread -= 1
        elif kind == LOST:
            rank, _, message = payload.decode().partition(" ")
            self._peers.fail(RankLost(int(rank), message))
        elif kind == BYE:
            self._peers.left.add(self.rank)
            self.stream.end()

    def _on_end(self, how: str) -> None:
        self.ended = True
        if self.rank not in self._peers.left and not self._peers.closed:
            self._peers.lose(self.rank, how)


def _missed(need: Need, blockers: list[Peer]) -> list[Peer]:
    """Those whose leaving means that the need will never be met."""
    gone = [peer for peer in blockers if peer.has_left]
    return [] if need.any_one and len(gone) < len(blockers) else gone


def named(ranks: Iterable[int]) -> str:
    listed = list(map(str, sorted(ranks)))
    return f"rank{'s' * (len(listed) > 1)} {first_few(listed, 8)}"
