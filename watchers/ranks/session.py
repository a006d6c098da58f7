"""A rank's part in its group. etcd is used only to find the others."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio
import msgspec
from anyio.abc import TaskGroup
from msgspec.structs import replace

from rollbook.discovery import InvalidInput, Membership, Registration
from rollbook.discovery._support.addresses import host_and_port, own_address
from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery._support.tasks import background
from rollbook.discovery._support.telemetry import log
from rollbook.discovery.format.membership import group_name

from ..watching import Watch, watch
from .channel import DEFAULT_TIMEOUT, Channel
from .identity import Identity
from .peers import BYE, DATA, Peer, Peers, RankTimeout, named
from .transport import Contact, call, listen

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

    def __init__(self, me: Registration, place: Membership, tasks: TaskGroup) -> None:
        self.rank, self.size = place.rank, place.expected
        self._me, self._place, self._tasks = me, place, tasks
        self._identity = Identity()
        self._peers = Peers(place.name)
        self._control = self._others(_CONTROL, range(self.size))
        self._channels: dict[str, Channel] = {}
        self._fleet: Watch | None = None
        self._roll: list[Contact] = []  # Fixed by rank 0 at the rendezvous.
        self._calling = self._at_barrier = False

    @property
    def connected(self) -> int:
        """How many ranks are there, this one included. Rank 0 counts streams; the others know less."""
        if self.rank == 0:
            return 1 + sum(peer.attached and not peer.ended for peer in self._control)
        if not self._roll:
            return sum(bool(self._contact_of(rank)) for rank in range(self.size))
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
        if not self._roll:
            with anyio.move_on_after(timeout) as waiting:
                async with watch(self._me.etcd, self._me.endpoint) as self._fleet:
                    await (self._gather() if self.rank == 0 else self._report())
            if waiting.cancelled_caught:
                raise RankTimeout(f"waited {timeout:g} s at the rendezvous of {self._place.name}: {self._absent()}")
            self._fleet = None
        return [
            Address(rank, each["address"].rpartition(":")[0].strip("[]"), each["url"])
            for rank, each in enumerate(self._roll)
        ]

    async def barrier(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Wait until every rank is here. After a time-out, calling again waits at the same barrier."""
        self._require_rendezvous()
        if self.rank and not self._at_barrier:
            self._control[0].post(DATA)
        self._at_barrier = True
        await self._peers.wait(lambda: [peer for peer in self._control if not peer.inbox], timeout, "at the barrier")
        self._at_barrier = False
        for peer in self._control:
            peer.inbox.popleft()
            if self.rank == 0:
                peer.post(DATA)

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
            self._tasks.start_soon(self._call_leader, name, others[0])
        self._channels[name] = Channel(name, members[0], window if leads else REPLY_WINDOW, others, self._peers)
        return self._channels[name]

    def _others(self, channel: str, members: Iterable[int]) -> list[Peer]:
        leader, *followers = members
        return [self._peers.get(channel, rank) for rank in (followers if self.rank == leader else [leader])]

    def _require_rendezvous(self) -> None:
        self._peers.check()
        if not self._roll:
            raise InvalidInput("call rendezvous() first")

    def _contact_of(self, rank: int) -> Contact:
        if not 0 <= rank < self.size:
            return {}
        if self._roll:
            return self._roll[rank]
        group = self._fleet.current.groups.get(group_name(self._me.name, self._place)) if self._fleet else None
        if not (self._fleet and group and (group.size, group.launch) == (self.size, self._place.launch)):
            return {}
        verdict = self._fleet.current.get(group.members[rank])
        if not (verdict and verdict.lifecycle and verdict.lifecycle.group and verdict.lifecycle.group.contact):
            return {}
        return {**verdict.lifecycle.group.contact, "url": verdict.url}

    async def _gather(self) -> None:
        assert self._fleet
        everyone = range(self.size)
        await self._peers.wait(
            lambda: [peer for peer in self._control if not peer.attached or peer.ended], float("inf"), "to connect"
        )
        self._peers.check()
        await self._fleet.wait_for(lambda _: all(map(self._contact_of, everyone)))
        self._roll = [self._contact_of(rank) for rank in everyone]
        for peer in self._control:
            peer.post(DATA + msgspec.json.encode(self._roll))

    async def _report(self) -> None:
        (leader,) = self._control
        if not self._calling:
            self._calling = True
            self._tasks.start_soon(self._keep_calling, leader)
        await self._peers.wait(lambda: [] if leader.inbox else [leader], float("inf"), "at the rendezvous")
        self._roll = list(msgspec.json.decode(leader.inbox.popleft(), type=list[dict[str, str]]))

    async def _keep_calling(self, leader: Peer) -> None:
        """Rank 0 may not have seen this rank yet, or what is published may be its predecessor's."""
        backoff = Backoff(0.01)
        while True:
            if contact := self._contact_of(0):
                if await call(contact, self._identity, self.rank, _CONTROL, leader):
                    return
            elif self._fleet and self._fleet.current.status != "closed":
                await self._fleet.wait_for(lambda snapshot: snapshot.status == "closed" or self._contact_of(0))
                continue
            await backoff.pause()

    async def _call_leader(self, channel: str, leader: Peer) -> None:
        backoff = Backoff(0.01)
        for _ in range(5):  # A leader other than rank 0 gets the roll at the same moment as this rank.
            if await call(self._roll[leader.rank], self._identity, self.rank, channel, leader):
                return
            await backoff.pause()
        self._peers.lose(leader.rank, "can't be reached")

    def _absent(self) -> str:
        if self._fleet is None or self._fleet.current.error:
            return "etcd can't be reached"
        if (own := self._fleet.current.excluded.get(self._me.name)) and own.state == "invalid":
            return f"this rank is excluded: {own.reason}"
        missing = [rank for rank in range(self.size) if not self._contact_of(rank)]
        missing = missing or [peer.rank for peer in self._control if not peer.attached]
        return f"{named(missing)} did not come" if missing else "rank 0 is still waiting for others"

    async def _leave(self) -> None:
        """Give what is queued a moment to go out. The control channel ends last, as it says that all have."""
        peers = self._peers
        peers.closed = True
        peers.changed.notify()
        channels = [peer for (channel, _), peer in peers.by_channel.items() if channel != _CONTROL]
        for ending in (channels, self._control):
            for peer in ending:
                peer.post(BYE)
            with anyio.move_on_after(_LINGER_AFTER_FAILURE if peers.failure else _LINGER, shield=True):
                await peers.changed.until(partial(_have_had_their_goodbye, ending))
        if not peers.failure and (missed := {peer.rank for peer in channels if peer.unread and not peer.attached}):
            log.warning("%s of %s never got its last messages; flush before leaving", named(missed), peers.group)


def _have_had_their_goodbye(peers: list[Peer]) -> bool:
    return not any(peer.is_owed_a_goodbye for peer in peers)


@asynccontextmanager
async def join_ranks(me: Registration, *, host: str | None = None, port: int = 0) -> AsyncIterator[Ranks]:
    """Listen for the other members of the registration's group, and publish how to reach this one.

    `host` is this host's address as the others see it; by default, the one from which it reaches etcd.
    """
    place = me.lifecycle.group
    if place is None:
        raise InvalidInput(f"{me.name} is not in a group; register it with group=Membership(...)")
    address = host_and_port(host or await own_address(me.etcd.settings.addresses), port)
    async with background() as tasks:
        ranks = Ranks(me, place, tasks)
        async with listen(address, ranks._identity, ranks._peers, ranks._contact_of) as bound:
            try:
                await me.update(group=replace(place, contact=ranks._identity.contact(bound)))
                yield ranks
            except BaseException:
                ranks._peers.lose(place.rank, "stopped with an error")
                raise
            finally:
                await ranks._leave()
