"""The group rule: members are routable only while every expected one is ready."""

from hashlib import blake2b

from msgspec import Struct

from rollbook.discovery.format.membership import Membership

from ..fleet.entries import Capacity, Entry, Exclusion, ExclusionState, Group, Verdict, Worker, as_worker, failure_of

_MOST_NAMED = 3
# In a larger group the members' reasons don't repeat what it lacks, or each arrival would change them all.
_LARGEST_DETAILED = 16


class Member(Struct, frozen=True, gc=False):
    verdict: Verdict
    """As it would stand outside the group."""
    place: Membership
    claimed: int
    seniority: int


class GroupJudge:
    """The members of one group, and where each stands.

    Tell it who has come, changed or left, and `settle` gives the entries that follow. It judges only the
    ranks that were touched, and all of them only when the group as a whole turns ready or stops being so.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.members: dict[str, Member] = {}
        self._claims: dict[int, dict[int, dict[str, Member]]] = {}  # By launch, rank and name.
        self._sizes: dict[tuple[int, int], int] = {}  # How many members of a launch expect a size.
        self._touched: set[tuple[int, int]] = set()
        self._standard: object = None  # What the ranks were last filled by.
        self._ranks = _Ranks(0)
        self._objection = ""

    def add(self, member: Member) -> None:
        name, place = member.verdict.name, member.place
        self.members[name] = self._claims.setdefault(place.launch, {}).setdefault(place.rank, {})[name] = member
        size = place.launch, place.expected
        self._sizes[size] = self._sizes.get(size, 0) + 1
        self._touched.add((place.launch, place.rank))

    def remove(self, name: str) -> None:
        place = self.members.pop(name).place
        ranks = self._claims[place.launch]
        del ranks[place.rank][name]
        if not ranks[place.rank]:
            del ranks[place.rank]
        if not ranks:
            del self._claims[place.launch]
        size = place.launch, place.expected
        self._sizes[size] -= 1
        if not self._sizes[size]:
            del self._sizes[size]
        self._touched.add((place.launch, place.rank))

    def settle(self) -> dict[str, Entry | None]:
        if not self.members:
            return {self._name: None}
        newest = self._claims[max(self._claims)]
        lead = _newest_first(newest[0 if 0 in newest else min(newest)])[0].place
        disputed = sum(launch == lead.launch for launch, _ in self._sizes) > 1
        if (standard := (lead.launch, lead.expected, lead.rank if disputed else None)) != self._standard:
            self._standard, self._ranks = standard, _Ranks(lead.expected)
            self._touched = {(launch, rank) for launch, ranks in self._claims.items() for rank in ranks}
        entries: dict[str, Entry | None] = {}
        due = [rank for launch, rank in self._touched if self._fill(launch, rank, lead, entries)]
        self._touched = set()
        group = entries[self._name] = self._ranks.group(self._name, lead.launch)
        detail = f"has {group.lacks}" if group.size <= _LARGEST_DETAILED else "is not ready"
        objection = "" if group.ready else f"its group {lead.name} {detail}"
        holders = self._ranks.holders
        for verdict in holders if objection != self._objection else map(holders.__getitem__, due):
            if verdict:
                waits = objection and _is_ready(verdict)
                entries[verdict.name] = _exclude(verdict, "waiting", objection) if waits else verdict
        self._objection = objection
        return entries

    def _fill(self, launch: int, rank: int, lead: Membership, misfits: dict[str, Entry | None]) -> bool:
        """Give the rank to its best claim, and exclude the others. False if it is not one of the group's."""
        holder, size = None, len(self._ranks.holders)
        for member in _newest_first(self._claims.get(launch, {}).get(rank, {})):
            verdict, place = member.verdict, member.place
            if launch != lead.launch:
                why = f"it is left from launch {launch} of {place.name}, which is now at {lead.launch}"
            elif place.expected != size:
                why = f"it takes {place.name} to have {place.expected} members; rank {lead.rank} says {size}"
            elif holder:
                why = f"rank {rank} of {place.name} is also claimed by the newer {holder.name}"
            else:
                holder = verdict
                continue
            misfits[verdict.name] = _exclude(verdict, "invalid", why)
        if counts := launch == lead.launch and rank < size:
            self._ranks.set(rank, holder)
        return counts


class _Ranks:
    """Who holds each rank, with running totals over them."""

    def __init__(self, size: int) -> None:
        self.holders: list[Verdict | None] = [None] * size
        self._names = [""] * size
        self._ready = bytearray(size)
        self._failures = {"": 0, "gone": size, "unhealthy": 0}
        self._sequences = self._blocks = self._incarnation = 0

    def set(self, rank: int, holder: Verdict | None) -> None:
        self._count(self.holders[rank], -1)
        self._count(holder, 1)
        self.holders[rank] = holder
        self._names[rank] = holder.name if holder else ""
        self._ready[rank] = _is_ready(holder)

    def group(self, name: str, launch: int) -> Group:
        size, ready = len(self._ready), self._ready.count(1)
        return Group(
            name,
            size,
            launch,
            tuple(self._names),
            ready,
            f"{ready} of {size}: {self._describe(size - ready)}" if ready < size else "",
            Capacity.sum([Capacity(self._sequences, self._blocks)]),
            "unhealthy" if self._failures["unhealthy"] else "gone" if self._failures["gone"] else "",
            f"{self._incarnation:012x}",
        )

    def _count(self, holder: Verdict | None, sign: int) -> None:
        self._failures[failure_of(holder)] += sign
        if holder is None:
            return
        if holder.lifecycle:
            identity = f"{holder.name} {holder.lifecycle.incarnation}".encode()
            self._incarnation ^= int.from_bytes(blake2b(identity, digest_size=6).digest())
        if isinstance(holder, Worker):
            _, sequences, blocks = holder.stored_card.sizes
            self._sequences += sign * sequences
            self._blocks += sign * blocks

    def _describe(self, unready: int) -> str:
        parts, rank = [], -1
        for _ in range(min(unready, _MOST_NAMED)):
            rank = self._ready.index(0, rank + 1)
            if isinstance(holder := self.holders[rank], Exclusion):
                host = holder.url.partition("//")[2].partition("/")[0]
                parts.append(f"rank {rank}{f' on {host}' if host else ''} is {holder.state}")
            else:
                parts.append(f"rank {rank} is missing")
        return ", ".join(parts) + (f", and {unready - _MOST_NAMED} more" if unready > _MOST_NAMED else "")


def _newest_first(claims: dict[str, Member]) -> list[Member]:
    """Of two claims to a rank, the newer is the replacement. Clocks tell only if a writer gives no seniority."""
    members = list(claims.values())
    if len(members) > 1:
        members.sort(key=lambda member: (-member.claimed, member.verdict.name))
        if all(member.seniority for member in members):
            members.sort(key=lambda member: -member.seniority)
    return members


def _is_ready(verdict: Verdict | None) -> bool:
    return verdict is not None and (isinstance(verdict, Worker) or verdict.state == "headless")


def _exclude(verdict: Verdict, state: ExclusionState, reason: str) -> Exclusion:
    return Exclusion(verdict.name, state, reason, verdict.url, as_worker(verdict), verdict.lifecycle, verdict.mark)
