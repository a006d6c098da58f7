"""A rank's part in its group."""

from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from rollbook.discovery import InvalidInput, Membership, Registration
from rollbook.discovery._support.addresses import host_and_port, own_address
from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery._support.tasks import background
from rollbook.discovery._support.telemetry import log

from .channel import DEFAULT_TIMEOUT, Channel
from .exchange import Barrier, Exchange
from .identity import Contact, Identity
from .peers import BYE, HEARTBEATS, Peer, Peers, named
from .poller import Poller
from .rendezvous import Rendezvous
from .sockets import CONNECT_TIMEOUT, bind
from .transport import answer_calls, call

MAX_CHANNELS = 64
# How many messages a rank can send back before the leader has to read.
REPLY_WINDOW = 1024
_CONTROL = ""  # The channel between rank 0 and every other, for the rendezvous and the barrier.
_LINGER, _LINGER_AFTER_FAILURE = 5.0, 0.5


class Address(NamedTuple):
    """Where one rank is."""

    rank: int
    host: str
    url: str
    """Where it serves requests; empty for a headless member without one."""


class Ranks:
    """One member's streams to the rest of its group. Call `rendezvous` first. A lost rank ends them for good."""

    def __init__(self, me: Registration, place: Membership, tasks: TaskGroup, peers: Peers) -> None:
        self.rank, self.size = place.rank, place.expected
        self._place, self._tasks, self._peers = place, tasks, peers
        self._identity = Identity()
        self._control = self._others(_CONTROL, range(self.size))
        self._rendezvous = Rendezvous(me, place, peers, self._control)
        self._barrier = Barrier(self.rank == 0, self._control)
        self._channels: dict[str, Channel] = {}
        self._called: set[int] = set()  # The leaders that this rank has started to call.

    @property
    def connected(self) -> int:
        """How many ranks are there, this one included. Rank 0 counts streams; the others know less."""
        if self.rank == 0:
            return 1 + sum(peer.attached and not peer.ended for peer in self._control)
        if not self._rendezvous.contacts:
            return sum(bool(self._rendezvous.contact_of(rank)) for rank in range(self.size))
        failure = self._peers.failure
        return self.size - len(self._peers.left | ({failure.rank} if failure else set()))

    @property
    def data_parallel_group(self) -> range:
        """The ranks that serve the same data-parallel rank as this one."""
        span = max(1, self.size // (self._place.parallel.dp if self._place.parallel else 1))
        first = self.rank // span * span
        return range(first, min(first + span, self.size))

    async def rendezvous(self, timeout: float = 300) -> list[Address]:
        """Wait until every rank has connected, and give their addresses."""
        if not self._rendezvous.contacts:
            await self._rendezvous.attend(timeout, self._start_calling_rank_0)
        return [
            Address(rank, each["address"].rpartition(":")[0].strip("[]"), each["url"])
            for rank, each in enumerate(self._rendezvous.contacts)
        ]

    async def barrier(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Wait until every rank is here. After a time-out, calling again waits at the same barrier."""
        self._require_rendezvous()
        with self._peers.lock:
            self._barrier.enter()
        await self._peers.wait(self._barrier.everyone, timeout)
        with self._peers.lock:
            self._barrier.leave()

    def channel(self, name: str, *, window: int = 1, among: Iterable[int] | None = None) -> Channel:
        """Open a channel among all ranks, or some. Each of them opens it, and the lowest leads.

        The leader runs ahead of its slowest reader by at most `window` messages; 1 is lock-step.
        """
        self._require_rendezvous()
        members = sorted(set(range(self.size) if among is None else among))
        if self.rank not in members or not 0 <= members[0] <= members[-1] < self.size:
            raise InvalidInput(f"a channel's members must be ranks of the group, and include this one, {self.rank}")
        if window < 1 or not 0 < len(name) <= 100:
            raise InvalidInput("a channel needs a window of at least 1, and a name of 1 to 100 characters")
        if name in self._channels or len(self._channels) >= MAX_CHANNELS:
            raise InvalidInput(f"the channel {name!r} is open already, or {MAX_CHANNELS} others are")
        others, leads = self._others(name, members), self.rank == members[0]
        if not leads:
            if members[0] not in self._called:
                self._called.add(members[0])
                self._tasks.start_soon(self._call_leader, members[0], HEARTBEATS)
            self._tasks.start_soon(self._call_leader, members[0], name)
        exchange = Exchange(name, window if leads else REPLY_WINDOW, others, self._peers)
        self._channels[name] = Channel(name, members[0], exchange)
        return self._channels[name]

    def _others(self, channel: str, members: Iterable[int]) -> list[Peer]:
        leader, *followers = members
        return [self._peers.get(channel, rank) for rank in (followers if self.rank == leader else [leader])]

    def _require_rendezvous(self) -> None:
        self._peers.check()
        if not self._rendezvous.contacts:
            raise InvalidInput("call rendezvous() first")

    def _start_calling_rank_0(self) -> None:
        if 0 not in self._called:
            self._called.add(0)
            self._tasks.start_soon(self._keep_calling_rank_0)

    async def _keep_calling_rank_0(self) -> None:
        """It may not have seen this rank yet, or what is published may be its predecessor's."""
        backoff = Backoff(0.01)
        while True:
            call_for = partial(self._call, await self._rendezvous.contact_of_rank_0(), 0, patience=CONNECT_TIMEOUT)
            if await call_for(HEARTBEATS) and await call_for(_CONTROL):
                return
            await backoff.pause()

    async def _call_leader(self, leader: int, channel: str | None) -> None:
        backoff = Backoff(0.01)
        for _ in range(5):  # A leader other than rank 0 gets the contacts at the same moment as this rank.
            if await self._call(self._rendezvous.contacts[leader], leader, channel):
                return
            await backoff.pause()
        if channel is not HEARTBEATS:  # The channel's own call tells whether the leader has just left in order.
            self._peers.lose(leader, "can't be reached")

    async def _call(self, contact: Contact, leader: int, channel: str | None, patience: float | None = None) -> bool:
        if sock := await call(contact, self._identity, self.rank, channel, patience):
            self._peers.attach(channel, leader, sock)
        return bool(sock)

    async def _leave(self) -> None:
        """Give what is queued a moment to go out. The control channel ends last, as it says that all have."""
        peers = self._peers
        with peers.lock:
            peers.closed = True
            peers.poller.notify()
            channels = [peer for (channel, _), peer in peers.by_channel.items() if channel != _CONTROL]
        for ending in (channels, self._control):
            with peers.lock:
                for peer in ending:
                    peer.post(BYE)
            with anyio.CancelScope(shield=True):
                linger = _LINGER_AFTER_FAILURE if peers.failure else _LINGER
                await peers.poller.until(partial(_have_had_their_goodbye, ending), linger)
        if not peers.failure and (missed := {peer.rank for peer in channels if peer.unread and not peer.attached}):
            log.warning("%s of %s never got its last messages; flush before leaving", named(missed), peers.group)


def _have_had_their_goodbye(peers: list[Peer]) -> bool:
    return not any(peer.is_owed_a_goodbye for peer in peers)


@asynccontextmanager
async def join_ranks(me: Registration, *, host: str | None = None, port: int = 0) -> AsyncIterator[Ranks]:
    """Listen for the other members of the registration's group, and publish how to reach this one.

    `host` is this host's address as the others see it; by default, the one from which it reaches etcd.
    """
    async with joined(me, host, port, Poller) as ranks:
        yield ranks


@asynccontextmanager
async def joined(me: Registration, host: str | None, port: int, kind: type[Poller]) -> AsyncIterator[Ranks]:
    """`join_ranks`, for either interface."""
    place = me.lifecycle.group
    if place is None:
        raise InvalidInput(f"{me.name} is not in a group; register it with group=Membership(...)")
    host = host or await own_address(me.etcd.settings.addresses)
    with ExitStack() as sockets:
        listener = sockets.enter_context(await bind(host, port))
        address = host_and_port(host, listener.getsockname()[1])
        peers = sockets.enter_context(closing(Peers(place.name, kind(), me.etcd.timing.rank_silence)))
        async with background() as tasks:
            ranks = Ranks(me, place, tasks, peers)
            tasks.start_soon(answer_calls, listener, ranks._identity, peers, ranks._rendezvous.contact_of)
            tasks.start_soon(peers.heartbeats.listen)
            try:
                await me.update(group=replace(place, contact=ranks._identity.contact(address)))
                yield ranks
            except BaseException:
                peers.lose(place.rank, "stopped with an error")
                raise
            finally:
                await ranks._leave()
