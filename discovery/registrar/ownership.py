"""Which of two registrars is the newer, for one id or for one rank of a group. Hosts' clocks don't decide it."""

from contextlib import suppress
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from ..errors import InvalidInput, LeaseNotFound, Superseded
from ..etcd import Link, ops
from ..etcd import etcd_pb2 as pb
from ..etcd.ops import Span
from ..format.membership import Membership
from ..format.notes import Claim, read_notes
from ..format.records import Lifecycle, read_lifecycle
from .worker_keys import Seen, WorkerKeys

_NUDGE = b" "  # It means nothing to readers, and a live registrar takes it away.
_POLL = 0.02
_WITNESSES = 32
_ONE_HISTORY = 2**40  # More revisions than etcd will reach.


class _Holder(NamedTuple):
    record: pb.KeyValue
    lifecycle: Lifecycle
    claim: Claim | None
    """None from rollbook 0.1.0."""
    seniority: int

    @property
    def is_returning(self) -> bool:
        """It has lost its first lease."""
        return self.claim is not None and self.claim.lease != f"{self.record.lease:x}"

    def has_rank_of(self, place: Membership) -> bool:
        its = self.lifecycle.group
        return its is not None and (its.name, its.rank) == (place.name, place.rank)


def _holder(record: pb.KeyValue | None) -> _Holder | None:
    with suppress(InvalidInput):
        if record is not None:
            notes = read_notes(record.value)
            return _Holder(record, read_lifecycle(record.value), notes.claim, notes.seniority)
    return None


class Ownership:
    """One registrar's claim.

    A registrar that has never been stored is the newest. For one that has, the first evidence that applies decides:

    1. One of the two has taken the other's place before.
    2. Only the rival has lost a lease: it is one that returns, and so the older.
    3. The rival still has its first lease, and came at a higher revision.
    4. Their revisions may be of different histories, so the rival is asked for its age.
    """

    def __init__(self, keys: WorkerKeys, name: str) -> None:
        self.seniority = 0
        self._first: Seen | None = None  # The first record that was stored with that seniority.
        self._keys = keys
        self._name = name
        self._claim: Claim | None = None  # Once it has been stored.
        self._born = 0.0  # When it was.
        self._older: set[str] = set()
        self._witnesses: set[int] = set()

    async def defend_id(self, link: Link, ours: Lifecycle, lease: int) -> int:
        """The `claimed` that outranks whoever else holds the id. Raises `Superseded` if that one is newer.

        A rival that doesn't answer loses the id. If it lives and is the newer, it takes it back when it returns.
        """
        rival = self._rival(lease)
        if rival is None:
            return ours.claimed
        if await self._is_newer(link, rival, ours, lease):
            raise Superseded(f"{self._name} was registered again by a newer process, so this one stops")
        return max(ours.claimed, rival.lifecycle.claimed + 1)

    async def place_in_rank(self, link: Link, ours: Lifecycle, lease: int) -> None:
        """Set `seniority`, before each new lease.

        A newcomer's is etcd's revision. One whose first record etcd has lost goes below all that came since. A
        restore may also have brought back its predecessor, so it looks for that, to go above it again.
        """
        if ours.group is None or self._claim is None:
            self.seniority, self._first = self._keys.read_at, None
            if ours.group:
                self._witnesses = _witnesses(await self._keys.endpoint_lifecycles(link, keys_only=True))
        elif self._first and await self._keys.history_lacks(link, self._first):
            if await self._outranks_predecessor(link, ours, ours.group, lease):
                self.seniority = self._keys.read_at
            else:
                self.seniority -= _ONE_HISTORY
            self._first = None

    async def _outranks_predecessor(self, link: Link, ours: Lifecycle, place: Membership, lease: int) -> bool:
        """After a wipe there is none, and the look ends early, or a fleet's return would cost its size squared."""
        page, rivals = await self._keys.endpoint_lifecycles(link), list[_Holder]()
        is_restored = not self._witnesses.isdisjoint(_witnesses(page))
        while True:
            holders = [each for kv in page.kvs if kv.key != self._keys.lifecycle_key and (each := _holder(kv))]
            rivals += (each for each in holders if each.seniority > 0 and each.has_rank_of(place))
            if not page.more or (not is_restored and all(each.is_returning for each in holders)):
                break
            page = await self._keys.endpoint_lifecycles(link, after=page.kvs[-1].key)
        for rival in rivals:
            is_newer = await self._is_newer(link, rival, ours, lease)
            if is_newer or (is_newer is None and not is_restored and rival.lifecycle.claimed > ours.claimed):
                return False
        return bool(rivals)

    def claim(self, lease: int) -> Claim:
        """What to store under this lease."""
        claim = self._claim or Claim(f"{lease:x}", self._keys.read_at)
        holder = _holder(self._keys.stored.get(self._keys.lifecycle_key))
        if holder is None or holder.claim is None:
            return claim
        if holder.claim.lease == claim.lease:
            is_nudged = holder.record.value.endswith(_NUDGE)
            return replace(holder.claim, age=round(anyio.current_time() - self._born, 3)) if is_nudged else holder.claim
        return replace(claim, replaces=holder.claim.lease) if claim.lease == f"{lease:x}" else claim

    def stored(self, claim: Claim) -> None:
        self._claim, self._born = claim, self._born or anyio.current_time()
        self._first = self._first or self._keys.seen(self._keys.lifecycle_key)
        self._older.add(claim.replaces)

    def _rival(self, lease: int) -> _Holder | None:
        holder = _holder(self._keys.stored.get(self._keys.lifecycle_key))
        ours = self._claim.lease if self._claim else f"{lease:x}"
        return None if holder and holder.claim and holder.claim.lease == ours else holder

    async def _is_newer(self, link: Link, rival: _Holder, lifecycle: Lifecycle, lease: int) -> bool | None:
        """None if only the rival could tell, and it doesn't answer."""
        ours, theirs = self._claim, rival.claim
        if ours is None:
            return False
        if theirs is None:
            return rival.lifecycle.claimed > lifecycle.claimed
        if theirs.replaces == ours.lease or theirs.lease in self._older:
            return theirs.replaces == ours.lease
        if rival.is_returning and ours.lease == f"{lease:x}":
            return False  # If our lease is lost too, etcd refuses the write, and this is asked again.
        if not rival.is_returning and theirs.revision > ours.revision:
            return True
        our_age = anyio.current_time() - self._born
        if (age := await _ask_age(link, rival.record)) is None:
            return None
        if age >= our_age:
            self._older.add(theirs.lease)
        return age < our_age


def _witnesses(page: pb.RangeReply) -> set[int]:
    """What a restore can bring back, and a wipe can't."""
    return {hash((kv.key, kv.lease or kv.mod_revision)) for kv in page.kvs[:_WITNESSES]}


async def _ask_age(link: Link, record: pb.KeyValue) -> float | None:
    """None if the record's registrar doesn't live. Two ages can be compared however the hosts' clocks are set."""
    deadline, is_nudged = anyio.current_time() + link.timing.reconnect_grace, False
    while anyio.current_time() < deadline:
        if not is_nudged:
            nudge = ops.put(record.key, record.value + _NUDGE, record.lease)
            with suppress(LeaseNotFound):
                is_nudged = (await link.txn([nudge], [ops.unchanged(record.key, record)])).succeeded
        await anyio.sleep(_POLL)
        holder = _holder(next(iter((await link.range(Span(record.key))).kvs), None))
        if holder is None:
            return None
        record = holder.record
        if is_nudged and not record.value.endswith(_NUDGE):
            return holder.claim.age if holder.claim else 0
    return None
