"""Which of two registrars is the newer, for one id or for one rank of a group. Hosts' clocks don't decide it."""

from contextlib import suppress
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from ..errors import InvalidInput, LeaseNotFound, Superseded
from ..etcd import Link, ops
from ..etcd import etcd_pb2 as pb
from ..etcd.ops import Span
from ..format.notes import Claim, read_notes
from ..format.records import Lifecycle, read_lifecycle
from .worker_keys import Seen, WorkerKeys

# A new member reads one page of lifecycles, so that a fleet's start doesn't cost the square of its size.
_PAGE = 256
_PAGES_AFTER_A_RESTORE = 32
_POLL = 0.02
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
    3. The rival came at a higher revision.
    4. The rival still has its first lease. If it lives, it came after a wipe; if not, a restore brought it back.
    """

    def __init__(self, keys: WorkerKeys, name: str) -> None:
        self.seniority = 0
        self._first: Seen | None = None  # The first record that was stored with that seniority.
        self._keys = keys
        self._name = name
        self._claim: Claim | None = None  # Once it has been stored.
        self._older: set[str] = set()

    async def defend_id(self, link: Link, ours: Lifecycle, lease: int) -> int:
        """The `claimed` that outranks whoever else holds the id. Raises `Superseded` if that one is newer."""
        rival = self._rival(lease)
        if rival is None:
            return ours.claimed
        if await self._is_newer(link, rival, ours, lease):
            raise Superseded(f"{self._name} was registered again by a newer process, so this one stops")
        return max(ours.claimed, rival.lifecycle.claimed + 1)

    async def place_in_rank(self, link: Link, ours: Lifecycle, lease: int) -> None:
        """Set `seniority`, before each new lease.

        A newcomer's is etcd's revision. One whose first record etcd has lost goes below all that came since. A
        restore may also have brought back its predecessor, so it looks for that, to go above it again. A newcomer
        notes its predecessors for that case.
        """
        if ours.group is None or self._claim is None:
            self.seniority, self._first = self._keys.read_at, None
            self._older.update(each.claim.lease for each in await self._rivals_for_rank(link, ours, 1) if each.claim)
        elif self._first and await self._keys.history_lacks(link, self._first):
            found = await self._rivals_for_rank(link, ours, _PAGES_AFTER_A_RESTORE)
            rivals = [each for each in found if each.seniority > 0]
            if rivals and not any([await self._is_newer(link, each, ours, lease) for each in rivals]):
                self.seniority = self._keys.read_at
            else:
                self.seniority -= _ONE_HISTORY
            self._first = None

    async def _rivals_for_rank(self, link: Link, ours: Lifecycle, pages: int) -> list[_Holder]:
        """A page that has only workers who have returned shows a wipe, which brings no predecessor back."""
        own_key, rank = self._keys.lifecycle_key, ours.group and (ours.group.name, ours.group.rank)
        endpoint, rivals = own_key.rpartition(b"/")[0], list[_Holder]()
        start = endpoint + b"/"
        for _ in range(pages if rank else 0):
            page = await link.range(Span(start, endpoint + b"0"), limit=_PAGE)
            holders = [each for record in page.kvs if record.key != own_key and (each := _holder(record))]
            rivals += (each for each in holders if (its := each.lifecycle.group) and (its.name, its.rank) == rank)
            if not page.more or all(each.is_returning for each in holders):
                break
            start = page.kvs[-1].key + b"\0"
        return rivals

    def claim(self, lease: int) -> Claim:
        """What to store under this lease."""
        claim = self._claim or Claim(f"{lease:x}", self._keys.read_at)
        holder = _holder(self._keys.stored.get(self._keys.lifecycle_key))
        if holder is None or holder.claim is None:
            return claim
        if holder.claim.lease == claim.lease:
            return holder.claim
        return replace(claim, replaces=holder.claim.lease) if claim.lease == f"{lease:x}" else claim

    def stored(self, claim: Claim) -> None:
        self._claim = claim
        self._first = self._first or self._keys.seen(self._keys.lifecycle_key)
        self._older.add(claim.replaces)

    def _rival(self, lease: int) -> _Holder | None:
        holder = _holder(self._keys.stored.get(self._keys.lifecycle_key))
        ours = self._claim.lease if self._claim else f"{lease:x}"
        return None if holder and holder.claim and holder.claim.lease == ours else holder

    async def _is_newer(self, link: Link, rival: _Holder, lifecycle: Lifecycle, lease: int) -> bool:
        ours, theirs = self._claim, rival.claim
        if ours is None:
            return False
        if theirs is None:
            return rival.lifecycle.claimed > lifecycle.claimed
        if theirs.replaces == ours.lease or theirs.lease in self._older:
            return theirs.replaces == ours.lease
        if rival.is_returning and ours.lease == f"{lease:x}":
            return False  # If our lease is lost too, etcd refuses the write, and this is asked again.
        if rival.is_returning:
            return (theirs.revision, theirs.lease) > (ours.revision, ours.lease)
        if theirs.revision > ours.revision or await _repairs(link, rival.record):
            return True
        self._older.add(theirs.lease)
        return False


async def _repairs(link: Link, record: pb.KeyValue) -> bool:
    """Whether the record's registrar lives, in which case it takes away a space that means nothing to readers."""
    nudged = record.value + b" "
    with suppress(LeaseNotFound):
        await link.txn([ops.put(record.key, nudged, record.lease)], [ops.unchanged(record.key, record)])
    deadline = anyio.current_time() + link.timing.reconnect_grace
    while anyio.current_time() < deadline:
        now = (await link.range(Span(record.key))).kvs
        if not now or now[0].value != nudged:
            return bool(now)
        await anyio.sleep(_POLL)
    return False
