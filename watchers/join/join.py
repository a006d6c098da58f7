"""The join: stored keys in, entries out."""

from collections import OrderedDict
from contextlib import suppress
from typing import TypeVar

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.holds import is_blank
from rollbook.discovery.format.keys import Keyspace
from rollbook.discovery.format.membership import group_name
from rollbook.discovery.format.notes import hidden_adapters, holds_no_worker, kept_mark, seniority_of
from rollbook.discovery.format.placeholder import parked_instance
from rollbook.discovery.format.records import (
    Mark,
    is_cordoned,
    read_adapter,
    read_base_card,
    read_instance,
    read_lifecycle,
    read_mark,
)

from ..fleet.entries import Entry, Exclusion, Verdict
from .group_rule import GroupJudge, Member
from .manifest_rule import judge_manifest
from .worker_rule import Invalid, Parked, Records, judge

T = TypeVar("T")

_MALFORMED = "the key is not v1/KIND/NAMESPACE/COMPONENT/ENDPOINT/ID with an id in lower-case hex"
_MOST_REMEMBERED = 10_000


class Join:
    """Takes puts and deletes, and gives the entries that they change.

    It does no I/O and has no clock. Once it is settled, its entries are a function of the keys that it holds,
    in whatever order they came. A change costs the same however many workers there are.
    """

    def __init__(self, keys: Keyspace) -> None:
        self._keys = keys
        self._records: dict[str, Records] = {}
        self._strays: dict[str, Exclusion] = {}  # Bad records that keep no worker from its traffic.
        self._groups: dict[str, GroupJudge] = {}
        self._group_of: dict[str, str] = {}
        # Dicts, because popping from a set that was once large stays slow.
        self._dirty: dict[str, None] = {}
        self._dirty_groups: dict[str, None] = {}
        self._manifests: dict[str, Entry | None] = {}  # Those that changed since the last `settle`.
        self._expiring: dict[str, bool] = {}  # By the order of deletes since a worker was last judged.
        self.calls_roll = False
        """A record has taken a worker out of service in order. The caller resets this."""
        self.lost: OrderedDict[str, None] = OrderedDict()
        """The latest workers that are known to have vanished without signing off, and have not returned."""
        self.unmarked_by: OrderedDict[str, str] = OrderedDict()
        """Who removed each of the latest marks to go."""

    def set(self, key: bytes, value: bytes | None) -> None:
        """Take a put, or with None a delete."""
        parsed = self._keys.parse(key)
        if parsed is None:
            self._set_other(key, value)
            return
        kind, name, suffix = parsed
        records = self._records.get(name)
        if records is None:
            records = self._records[name] = Records(name)
        self._dirty[records.name] = None
        if kind == "instances":
            if value is None and records.url is not None and not is_cordoned(records.mark):
                self._expiring.setdefault(name, True)
            try:
                records.url = None if value is None else read_instance(name, value)
            except InvalidInput as error:
                records.url = _parked(name, value or b"") or Invalid(f"its instance record is invalid: {error}")
        elif kind == "mdc" and suffix is None:
            try:
                records.card = None if value is None else read_base_card(name, value)
            except InvalidInput as error:
                records.card = Invalid(f"its model card is invalid: {error}")
        else:
            if kind == "lifecycle":
                self._note_order(records, is_deleted=value is None)
            try:
                mark = records.mark
                _set_side_record(records, kind, suffix, value)
                if kind == "marks" and records.mark:
                    self._note_signature(records, records.mark)
                self.calls_roll = self.calls_roll or _calls_roll(records, kind, mark)
                if self._strays:
                    self._set_stray(key, None)
            except InvalidInput as error:
                _set_side_record(records, kind, suffix, None)
                self._set_stray(key, f"the record is invalid, and is ignored: {error}", name)

    @property
    def settled(self) -> bool:
        return not (self._dirty or self._dirty_groups or self._manifests)

    def settle(self, limit: int) -> dict[str, Entry | None]:
        """About `limit` of the entries that may have changed. None stands for one that is no more."""
        entries, self._manifests = self._manifests, {}
        dirty = self._dirty
        for _ in range(min(limit, len(dirty))):
            name, _ = dirty.popitem()
            verdict = self._judge(name)
            if name in self._group_of:
                self._leave_group(name)
            if verdict and (lifecycle := verdict.lifecycle) and lifecycle.group:
                self._enter_group(Member(verdict, lifecycle.group, lifecycle.claimed, self._records[name].seniority))
            else:
                entries[name] = verdict
        while not dirty and self._dirty_groups and len(entries) < limit:
            name, _ = self._dirty_groups.popitem()
            entries |= self._groups[name].settle()
            if not self._groups[name].members:
                del self._groups[name]
        return entries

    def _judge(self, name: str) -> Verdict | None:
        records = self._records.get(name)
        if records is None:
            return self._strays.get(name)
        if self._expiring or self.lost:
            self._note_loss(records)
        verdict = judge(records)
        if verdict is None:
            del self._records[name]
        return verdict

    def _note_order(self, records: Records, is_deleted: bool) -> None:
        """A lease deletes the instance, the lifecycle and then the card. A worker that signs off doesn't."""
        if records.url is not None if is_deleted else records.name in self._expiring:
            self._expiring[records.name] = False
        elif is_deleted and records.card and records.lifecycle and records.lifecycle.signs_off_cards_first:
            self._expiring[records.name] = True

    def _note_loss(self, records: Records) -> None:
        expired = self._expiring.pop(records.name, False)
        if records.has_worker:
            self.lost.pop(records.name, None)
        elif expired:
            _remember(self.lost, records.name, None)

    def _note_signature(self, records: Records, mark: Mark) -> None:
        """A mark that only says who removed it counts as none, so its delete wakes nobody."""
        self.unmarked_by.pop(records.name, None)
        if mark.edited_by and is_blank(mark) and not mark.absorbed:
            records.mark = None
            _remember(self.unmarked_by, records.name, mark.edited_by)

    def _set_other(self, key: bytes, value: bytes | None) -> None:
        """A key that is no worker's."""
        if declared := self._keys.parse_manifest(key):
            name = self._keys.printable(key)
            self._manifests[name] = None if value is None else judge_manifest(name, *declared, value)
        elif self._keys.manifests_namespace(key) is not None:
            self._set_stray(key, None if value is None else "the key is not v1/manifests/NAMESPACE/MODEL")
        elif value is None or parked_instance(value) is None:  # A placeholder's twin lasts only a moment.
            self._set_stray(key, None if value is None else _MALFORMED)

    def _set_stray(self, key: bytes, reason: str | None, owner: str = "") -> None:
        name = self._keys.printable(key)
        if reason is not None:
            self._strays[name] = Exclusion(name, "invalid", reason, owner=owner)
        elif self._strays.pop(name, None) is None:
            return
        self._dirty[name] = None

    def _enter_group(self, member: Member) -> None:
        name = member.verdict.name
        group = self._group_of[name] = group_name(name, member.place)
        if group not in self._groups:
            self._groups[group] = GroupJudge(group)
        self._groups[group].add(member)
        self._dirty_groups[group] = None

    def _leave_group(self, name: str) -> None:
        group = self._group_of.pop(name)
        self._groups[group].remove(name)
        self._dirty_groups[group] = None


def _remember(latest: OrderedDict[str, T], name: str, value: T) -> None:
    latest[name] = value
    if len(latest) > _MOST_REMEMBERED:
        latest.popitem(last=False)


def _calls_roll(records: Records, kind: str, before: Mark | None) -> bool:
    if kind == "lifecycle":
        return records.lifecycle is not None and records.lifecycle.state == "draining"
    if kind != "marks" or not (records.mark and records.mark.cordoned):
        return False
    # A drain's question is for the worker alone.
    return not (before and before.cordoned and before.recount < records.mark.recount)


def _parked(name: str, value: bytes) -> Parked | None:
    with suppress(InvalidInput):
        return Parked(read_instance(name, parked_instance(value) or b""))
    return None


def _set_side_record(records: Records, kind: str, suffix: str | None, value: bytes | None) -> None:
    if suffix is not None:
        records.adapter_names = None
        if value is not None:
            records.adapters = records.adapters or {}
            records.adapters[suffix] = read_adapter(records.name, suffix, value)
        elif records.adapters:
            records.adapters.pop(suffix, None)
    elif kind == "lifecycle":
        lifecycle = None if value is None else read_lifecycle(value)
        records.last_words = lifecycle.left_behind if lifecycle else None
        records.kept = kept_mark(value or b"")
        records.lifecycle = None if lifecycle and holds_no_worker(lifecycle, records.kept) else lifecycle
        if records.lifecycle and records.lifecycle.group:
            records.seniority = seniority_of(value or b"")
        if (hidden := hidden_adapters(value or b"")) != records.hidden_adapters:
            records.hidden_adapters, records.adapter_names = hidden, None
    else:
        records.mark = None if value is None else read_mark(value)
