"""How a group's ranks find each other. This is the only use that they make of etcd."""

import math
from collections.abc import Callable

import anyio
import msgspec

from rollbook.discovery import Membership, Registration
from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery._support.tasks import background
from rollbook.discovery.format.membership import group_name

from ..watching import Watch, watch
from .identity import Contact, is_compatible
from .peers import DATA, Need, Peer, Peers, RankTimeout, named
from .stream import frame

_LEFTOVERS_LAST = 12.0  # A dead rank's record, at the default TTL.
_OTHER_VERSION = "runs a version of rollbook that this one can't talk to; give all ranks the same version"


class Rendezvous:
    """Each rank calls rank 0, whose contact it reads from etcd. When all have, rank 0 sends them everyone's contact.

    `others` are this rank's peers on the control channel. From then on `contacts` is fixed, and etcd is not read.
    """

    def __init__(self, me: Registration, place: Membership, peers: Peers, others: list[Peer]) -> None:
        self.contacts: list[Contact] = []
        self._me, self._place, self._peers, self._others = me, place, peers, others
        self._everyone = range(place.expected)
        self._fleet: Watch | None = None

    async def attend(self, timeout: float, start_calling: Callable[[], None]) -> None:
        with anyio.move_on_after(timeout) as waiting:
            async with watch(self._me.etcd, self._me.endpoint) as self._fleet, background() as beside:
                beside.start_soon(self._refuse_other_versions)
                if self._place.rank == 0:
                    await self._lead(self._fleet)
                else:
                    start_calling()
                    await self._follow()
        if waiting.cancelled_caught:
            raise RankTimeout(f"waited {timeout:g} s at the rendezvous of {self._place.name}: {self._absent()}")
        self._fleet = None

    def contact_of(self, rank: int) -> Contact:
        """Empty if there is none yet."""
        if rank not in self._everyone:
            return {}
        if self.contacts:
            return self.contacts[rank]
        group = self._fleet.current.groups.get(group_name(self._me.name, self._place)) if self._fleet else None
        if not (self._fleet and group and (group.size, group.launch) == (self._place.expected, self._place.launch)):
            return {}
        verdict = self._fleet.current.get(group.members[rank])
        if not (verdict and verdict.lifecycle and verdict.lifecycle.group and verdict.lifecycle.group.contact):
            return {}
        return {**verdict.lifecycle.group.contact, "url": verdict.url}

    async def contact_of_rank_0(self) -> Contact:
        """Waits for one that can be called. It may still be that of a predecessor."""
        backoff = Backoff(0.01)
        while not is_compatible(contact := self.contact_of(0)):
            if self._fleet and self._fleet.current.status != "closed":
                await self._fleet.wait_for(lambda now: now.status == "closed" or is_compatible(self.contact_of(0)))
            else:  # Between two tries at the rendezvous.
                await backoff.pause()
        return contact

    async def _lead(self, fleet: Watch) -> None:
        connected = Need(lambda: [peer for peer in self._others if not peer.attached or peer.ended], "to connect")
        await self._peers.wait(connected, math.inf)
        self._peers.check()
        await fleet.wait_for(lambda _: all(map(self.contact_of, self._everyone)))
        self.contacts = [self.contact_of(rank) for rank in self._everyone]
        announcement = frame(DATA, msgspec.json.encode(self.contacts))
        with self._peers.lock:
            for peer in self._others:
                peer.stream.write(announcement)

    async def _follow(self) -> None:
        (leader,) = self._others
        await self._peers.wait(Need(lambda: [] if leader.inbox else [leader], "at the rendezvous"), math.inf)
        self.contacts = list(msgspec.json.decode(leader.inbox.popleft(), type=list[dict[str, str]]))

    def _incompatible(self) -> dict[int, Contact]:
        contacts = enumerate(map(self.contact_of, self._everyone))
        return {rank: contact for rank, contact in contacts if contact and not is_compatible(contact)}

    async def _refuse_other_versions(self) -> None:
        """Not at first sight: just after an upgrade, the record may be that of a rank's dead predecessor."""
        earlier: dict[int, Contact] = {}
        while True:
            found = self._incompatible()
            for rank, contact in found.items():
                if earlier.get(rank) == contact:
                    self._peers.lose(rank, _OTHER_VERSION)
            earlier = found
            await anyio.sleep(_LEFTOVERS_LAST)

    def _absent(self) -> str:
        if self._fleet is None or self._fleet.current.error:
            return "etcd can't be reached"
        if (own := self._fleet.current.excluded.get(self._me.name)) and own.state == "invalid":
            return f"this rank is excluded: {own.reason}"
        if incompatible := self._incompatible():
            return f"rank {min(incompatible)} {_OTHER_VERSION}"
        missing = [rank for rank in self._everyone if not self.contact_of(rank)]
        missing = missing or [peer.rank for peer in self._others if not peer.attached]
        return f"{named(missing)} did not come" if missing else "rank 0 is still waiting for others"
