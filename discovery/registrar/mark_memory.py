"""A worker's memory of its mark, so that an operator's intent outlasts etcd's data."""

import secrets

from .._support.telemetry import log
from ..etcd import Link
from ..format.holds import intent, is_blank, merged
from ..format.notes import Claim, KeptMark, Notes, effective_mark, with_note
from ..format.records import FORMAT, Lifecycle, Mark, own_record
from .worker_keys import Seen, WorkerKeys


class MarkMemory:
    """Tells a mark that etcd has lost from one that an operator changed, and keeps the first.

    A kept mark goes into the worker's lifecycle, since its role may not let it write marks. Readers add it to
    the stored mark, until that says that it has absorbed it.
    """

    def __init__(self, keys: WorkerKeys, name: str) -> None:
        self._keys, self._name = keys, name
        self._kept: KeptMark | None = None
        self._seen: Seen | None = None
        self._stored: Mark | None = None
        self._is_new = True
        self.acknowledged = 0
        """The `revision` that the worker's lifecycle was last stored with."""

    @property
    def mark(self) -> Mark | None:
        return effective_mark(self._stored, self._kept)

    @property
    def revision(self) -> int:
        """When the stored mark was last written. 0 if there is none."""
        return self._seen.record.mod_revision if self._seen else 0

    def notes(self, claim: Claim, seniority: int) -> Notes:
        return Notes(claim, seniority, kept_mark=self._kept, mark_revision=self.revision)

    async def catch_up(self, link: Link) -> None:
        """Call it after each read of the keys."""
        keys, known = self._keys, self.mark
        if self._is_new:
            self._kept = keys.kept  # A predecessor's.
        elif known and not is_blank(known) and self._lacks(known) and await self._was_lost(link):
            log.warning("etcd has lost the mark of %s, which keeps it until an operator lifts it", self._name)
            self._kept = KeptMark(secrets.token_hex(6), intent(known))
        self._seen, self._stored, self._is_new = keys.seen(keys.mark_key), keys.mark, False
        if self._kept and self._stored and self._stored.absorbed == self._kept.id:
            self._kept = None

    async def leave(self, link: Link, lease: int) -> None:
        """Put a kept mark in place of the worker's keys, on no lease, for its successor or an operator to take up."""
        if self._kept:
            record = own_record(Lifecycle(format=FORMAT, state="gone"))
            await self._keys.leave_behind(link, lease, with_note(record, "kept_mark", self._kept))

    def _lacks(self, known: Mark) -> bool:
        stored = self._keys.mark
        return intent(merged(stored, known)) != intent(stored)

    async def _was_lost(self, link: Link) -> bool:
        """Whether etcd's present history lacks the mark that we last saw stored."""
        if self._seen is None:
            return False
        if (is_lost := await self._keys.history_lacks(link, self._seen)) is not None:
            return is_lost
        # Then our own lifecycle tells, if it is from before we saw the mark.
        ours = self._keys.stored.get(self._keys.lifecycle_key)
        return ours is not None and ours.mod_revision < self.revision <= self.acknowledged
