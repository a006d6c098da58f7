"""Ranks for blocking engine loops. See the async classes for what each call does.

A channel's calls and the barrier use the sockets from the caller's own thread. Between calls, the connection's
loop does.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from rollbook.discovery import Etcd

from ..sync import Connection, Registration
from . import channel, session
from .channel import DEFAULT_TIMEOUT
from .exchange import Message
from .peers import Need, Peers
from .session import Address
from .shared_poller import SharedPoller

__all__ = ["Channel", "Ranks", "join_ranks"]


class _Caller:
    """Waiting on the caller's own thread."""

    def __init__(self, connection: Connection[Etcd], peers: Peers) -> None:
        assert isinstance(peers.poller, SharedPoller)
        self._home, self._peers, self._poller = connection.source.home, peers, peers.poller

    def lock(self) -> AbstractContextManager[object]:
        """Hold it for the calls below, and for the step that follows a wait."""
        self._home.check_process()
        return self._peers.lock

    def wait(self, need: Need, timeout: float) -> None:
        self._poller.block_until(partial(self._peers.is_decided, need), timeout)
        self._peers.require(need, timeout)

    def look(self) -> None:
        """Take in what has arrived."""
        self._poller.block_until(lambda: False, 0)


class Channel:
    """The blocking form of the async `Channel`."""

    def __init__(self, connection: Connection[Etcd], source: channel.Channel) -> None:
        self.name, self.leader = source.name, source.leader
        self._exchange, self._caller = source._exchange, _Caller(connection, source._peers)

    def send(self, payload: bytes, timeout: float = DEFAULT_TIMEOUT) -> None:
        with self._caller.lock():
            prepared = self._exchange.prepare(payload)
            self._caller.wait(self._exchange.room, timeout)
            self._exchange.send(prepared)

    def flush(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        with self._caller.lock():
            self._caller.wait(self._exchange.all_read, timeout)

    def receive(self, timeout: float = DEFAULT_TIMEOUT) -> Message:
        with self._caller.lock():
            self._caller.wait(self._exchange.message, timeout)
            return self._exchange.take()

    @property
    def pending(self) -> int:
        with self._caller.lock():
            self._caller.look()
        return self._exchange.pending


class Ranks:
    """The blocking form of the async `Ranks`."""

    def __init__(self, connection: Connection[Etcd], source: session.Ranks) -> None:
        self.rank, self.size, self.data_parallel_group = source.rank, source.size, source.data_parallel_group
        self._connection, self._source = connection, source
        self._caller = _Caller(connection, source._peers)

    @property
    def connected(self) -> int:
        return self._source.connected

    def rendezvous(self, timeout: float = 300) -> list[Address]:
        return self._connection.run(self._source.rendezvous, timeout)

    def barrier(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        barrier = self._source._barrier
        with self._caller.lock():
            self._source._require_rendezvous()
            barrier.enter()
            self._caller.wait(barrier.everyone, timeout)
            barrier.leave()

    def channel(self, name: str, *, window: int = 1, among: Iterable[int] | None = None) -> Channel:
        async def open_on_the_loop() -> channel.Channel:
            return self._source.channel(name, window=window, among=among)

        return Channel(self._connection, self._connection.run(open_on_the_loop))


@contextmanager
def join_ranks(me: Registration, *, host: str | None = None, port: int = 0) -> Iterator[Ranks]:
    """The blocking form of the async `join_ranks`."""
    with me.connection.enter(session.joined(me.source, host, port, SharedPoller)) as ranks:
        yield Ranks(me.connection, ranks)
