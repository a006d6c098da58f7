"""Ranks for blocking engine loops. See the async classes for what each call does."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rollbook.discovery import Etcd

from ..sync import Connection, Registration
from . import channel, session
from .channel import DEFAULT_TIMEOUT, Message
from .session import Address

__all__ = ["Channel", "Ranks", "join_ranks"]


class Channel:
    """The blocking form of the async `Channel`."""

    def __init__(self, connection: Connection[Etcd], source: channel.Channel) -> None:
        self.name, self.leader = source.name, source.leader
        self._run, self._source = connection.run, source

    def send(self, payload: bytes, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._run(self._source.send, payload, timeout)

    def flush(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._run(self._source.flush, timeout)

    def receive(self, timeout: float = DEFAULT_TIMEOUT) -> Message:
        return self._run(self._source.receive, timeout)

    @property
    def pending(self) -> int:
        return self._source.pending


class Ranks:
    """The blocking form of the async `Ranks`."""

    def __init__(self, connection: Connection[Etcd], source: session.Ranks) -> None:
        self.rank, self.size, self.data_parallel_group = source.rank, source.size, source.data_parallel_group
        self._connection, self._source = connection, source

    @property
    def connected(self) -> int:
        return self._source.connected

    def rendezvous(self, timeout: float = 300) -> list[Address]:
        return self._connection.run(self._source.rendezvous, timeout)

    def barrier(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._connection.run(self._source.barrier, timeout)

    def channel(self, name: str, *, window: int = 1, among: Iterable[int] | None = None) -> Channel:
        async def open_on_the_loop() -> channel.Channel:
            return self._source.channel(name, window=window, among=among)

        return Channel(self._connection, self._connection.run(open_on_the_loop))


@contextmanager
def join_ranks(me: Registration, *, host: str | None = None, port: int = 0) -> Iterator[Ranks]:
    """The blocking form of the async `join_ranks`."""
    with me.connection.enter(session.join_ranks(me.source, host=host, port=port)) as ranks:
        yield Ranks(me.connection, ranks)
