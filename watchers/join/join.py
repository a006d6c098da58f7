"""The join: stored keys in, entries out.

It does no I/O and has no clock. What it gives is a function of the keys that it holds, in whatever order
they came. The one exception is `hold`, which keeps workers that a wiped etcd has lost.
"""

from collections.abc import Iterable
from itertools import chain

from msgspec.structs import replace

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.keys import Keyspace
from rollbook.discovery.format.records import read_adapter, read_base_card, read_instance, read_lifecycle, read_mark

from ..fleet.entries import Entry, Exclusion, Verdict, group_name
from .group_rule import Member, judge_group
from .worker_rule import Invalid, Records, judge

_MALFORMED = "the key is not v1/KIND/NAMESPACE/COMPONENT/ENDPOINT/ID with an id in lower-case hex"


class Join:
    def __init__(self, keys: Keyspace) -> None:
        self._keys = keys
        self._records: dict[str, Records] = {}
        self._strays: dict[str, Exclusion] = {}  # Bad records that keep no worker from its traffic.
        self._groups: dict[str, dict[str, Member]] = {}
        self._group_of: dict[str, str] = {}
        # Dicts, because popping from a set that was once large stays slow.
        self._dirty: dict[str, None] = {}
        self._dirty_groups: dict[str, None] = {}
        self.held: dict[str, Records] = {}
        self.signed_off: set[str] = set()
        """Workers that removed themselves, as opposed to expiring. The caller clears it."""

    def set(self, key: bytes, value: bytes | None) -> None:
        """Take a put, or with None a delete."""
        parsed = self._keys.parse(key)
        if parsed is None:
            self._set_stray(key, None if value is None else _MALFORMED)
            return
        kind, name, suffix = parsed
        records = self._records.get(name)
        if records is None:
            records = self._records[name] = Records(name)
        self._dirty[records.name] = None
        if kind == "instances":
            try:
                records.url = None if value is None else read_instance(name, value)
            except InvalidInput as error:
                records.url = Invalid(f"its instance record is invalid: {error}")
        elif kind == "mdc" and suffix is None:
            try:
                records.card = None if value is None else read_base_card(name, value)
            except InvalidInput as error:
                records.card = Invalid(f"its model card is invalid: {error}")
        else:
            if value is None and kind == "lifecycle" and records.url is not None:
                self.signed_off.add(name)
            try:
                _set_side_record(records, kind, suffix, value)
                if self._strays:
                    self._set_stray(key, None)
            except InvalidInput as error:
                _set_side_record(records, kind, suffix, None)
                self._set_stray(key, f"the record is invalid, and is ignored: {error}", name)

    @property
    def settled(self) -> bool:
        return not (self._dirty or self._dirty_groups)

    def settle(self, limit: int) -> dict[str, Entry | None]:
        """About `limit` of the entries that may have changed. None stands for one that is no more."""
        entries: dict[str, Entry | None] = {}
        dirty = self._dirty
        for _ in range(min(limit, len(dirty))):
            name, _ = dirty.popitem()
            verdict = self._judge(name)
            if name in self._group_of:
                self._leave_group(name)
            if verdict and (lifecycle := verdict.lifecycle) and lifecycle.group:
                self._enter_group(Member(verdict, lifecycle.group, lifecycle.claimed))
            else:
                entries[name] = verdict
        while not dirty and self._dirty_groups and len(entries) < limit:
            name, _ = self._dirty_groups.popitem()
            entries |= judge_group(name, self._groups[name].values()) if name in self._groups else {name: None}
        return entries

    def succeed(self, older: "Join") -> None:
        """Take over from the join of an earlier list, whose entries must all be judged again."""
        self._dirty |= dict.fromkeys(chain(older._records, older._strays, older._groups, older.held))

    def lacks(self, name: str) -> bool:
        """Whether the worker is absent, or only partly back."""
        records = self._records.get(name)
        return records is None or (records.lifecycle is None and (records.url is None or records.card is None))

    def hold(self, older: "Join", names: Iterable[str]) -> None:
        """Keep these workers as the older join had them, until they return or are released."""
        for name in names:
            self.held[name] = older.held.get(name) or older._records[name]
            self._dirty[name] = None

    def release(self) -> None:
        self._dirty |= dict.fromkeys(self.held)
        self.held.clear()

    def _judge(self, name: str) -> Verdict | None:
        records = self._records.get(name)
        if name in self.held:
            if self.lacks(name):
                held = self.held[name]
                verdict = judge(replace(held, mark=(records and records.mark) or held.mark))
                return verdict and replace(verdict, unconfirmed=True)
            del self.held[name]
        if records is None:
            return self._strays.get(name)
        verdict = judge(records)
        if verdict is None:
            del self._records[name]
        return verdict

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
        self._groups.setdefault(group, {})[name] = member
        self._dirty_groups[group] = None

    def _leave_group(self, name: str) -> None:
        group = self._group_of.pop(name)
        del self._groups[group][name]
        if not self._groups[group]:
            del self._groups[group]
        self._dirty_groups[group] = None


def _set_side_record(records: Records, kind: str, suffix: str | None, value: bytes | None) -> None:
    if suffix is not None:
        records.adapter_names = None
        if value is not None:
            records.adapters = records.adapters or {}
            records.adapters[suffix] = read_adapter(records.name, suffix, value)
        elif records.adapters:
            records.adapters.pop(suffix, None)
    elif kind == "lifecycle":
        records.lifecycle = None if value is None else read_lifecycle(value)
    else:
        records.mark = None if value is None else read_mark(value)
