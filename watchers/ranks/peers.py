"""One end of one stream between two ranks, and the waiting that all of a rank's streams share.

A frame is one byte for its kind, then its payload. Frames are queued and written by the stream's own task,
so a caller that is cancelled can neither cut a message in half nor kill the stream.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol

import anyio
import grpc

from rollbook.discovery._support.latest import Condition
from rollbook.discovery._support.rpc import guarded
from rollbook.discovery._support.tasks import background
from rollbook.discovery.errors import Closed, RollbookError, Unreachable

WELCOME, DATA, READ, LOST, BYE = b"W", b"D", b"R", b"L", b"B"


class RankLost(RollbookError, ConnectionError):
    """A rank died, or left while it was needed. The group's streams can't be used again."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank


class RankTimeout(RollbookError, TimeoutError):
    """A wait ran out. Nothing is lost, and it can be tried again."""


class Stream(Protocol):
    async def read(self) -> Any: ...

    async def write(self, frame: bytes, /) -> None: ...


class Peers:
    def __init__(self, group: str) -> None:
        self.group = group
        self.failure: RankLost | None = None
        self.closed = False
        self.left: set[int] = set()
        self.changed = Condition()
        self.by_channel: dict[tuple[str, int], Peer] = {}

    def get(self, channel: str, rank: int) -> "Peer":
        return self.by_channel.get((channel, rank)) or self.by_channel.setdefault((channel, rank), Peer(self, rank))

    def lose(self, rank: int, how: str) -> RankLost:
        return self.fail(RankLost(rank, f"rank {rank} of {self.group} {how}"))

    def fail(self, failure: RankLost) -> RankLost:
        """Only the first failure counts, and every rank is told of it."""
        if self.failure is None:
            self.failure = failure
            for peer in self.by_channel.values():
                peer.post(LOST + f"{failure.rank} {failure}".encode())
            self.changed.notify()
        return RankLost(self.failure.rank, str(self.failure))

    def check(self) -> None:
        if self.failure:
            raise self.fail(self.failure)
        if self.closed:
            raise Closed(f"this rank has left {self.group}")

    async def wait(
        self, blockers: Callable[[], list["Peer"]], timeout: float, what: str, any_one: bool = False
    ) -> None:
        """Until no peer blocks. With `any_one`, a single blocker that is still there may yet end the wait."""
        if not (waiting := blockers()):
            return

        def is_free() -> bool:
            nonlocal waiting
            if waiting := blockers():
                self.check()
                gone = [peer for peer in waiting if peer.has_left]
                if gone and (len(gone) == len(waiting) or not any_one):
                    raise self.lose(gone[0].rank, f"left, and was needed {what}")
            return not waiting

        with anyio.move_on_after(timeout):
            await self.changed.until(is_free)
            return
        raise RankTimeout(f"waited {timeout:g} s for {named(peer.rank for peer in waiting)} of {self.group} {what}")


class Peer:
    def __init__(self, peers: Peers, rank: int) -> None:
        self.rank = rank
        self.attached = self.ended = False
        self.inbox: deque[bytes] = deque()
        self.unread = 0
        """Messages sent to the peer that it has not read."""
        self._peers = peers
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()

    @property
    def has_left(self) -> bool:
        return self.ended or (not self.attached and self.rank in self._peers.left)

    @property
    def is_owed_a_goodbye(self) -> bool:
        return not self.has_left and (self.attached or (self.unread > 0 and not self._peers.failure))

    def post(self, frame: bytes) -> None:
        self._outbox.put_nowait(frame)

    def send(self, frame: bytes) -> None:
        self.unread += 1
        self.post(frame)

    def take(self) -> bytes:
        self.post(READ)
        return self.inbox.popleft()

    async def carry(self, stream: Stream, greeting: bytes = b"") -> None:
        """Until the stream ends. One that ends without a goodbye, from either side, is a lost rank."""
        self.attached = True
        self._peers.changed.notify()
        try:
            async with background() as tasks:
                tasks.start_soon(self._write_all, stream, greeting)
                with suppress(grpc.aio.BaseError, Unreachable):
                    while (frame := await guarded(stream.read())) is not grpc.aio.EOF:
                        if not self._receive(frame):
                            self._peers.left.add(self.rank)
                            return
        finally:
            self.ended = True
            if self.rank not in self._peers.left and not self._peers.closed:
                self._peers.lose(self.rank, "has died, or lost its connection")
            self._peers.changed.notify()

    def _receive(self, frame: bytes) -> bool:
        kind = frame[:1]
        if kind == DATA:
            self.inbox.append(frame[1:])
        elif kind == READ:
            self.unread -= 1
        elif kind == LOST:
            rank, _, message = frame[1:].decode().partition(" ")
            self._peers.fail(RankLost(int(rank), message))
        self._peers.changed.notify()
        return kind != BYE

    async def _write_all(self, stream: Stream, greeting: bytes) -> None:
        # The reader learns of a broken stream too, and reports it.
        with suppress(grpc.aio.BaseError, Unreachable):
            if greeting:
                await guarded(stream.write(greeting))
            while True:
                await guarded(stream.write(await self._outbox.get()))


def named(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return f"rank{'s' * (len(listed) > 1)} {', '.join(map(str, listed[:8]))}{more}"
