"""What a registrar wants stored, as a value. No I/O: each change is checked, and gives a new value."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from ..errors import InvalidInput
from ..format.cards import Lora, ModelCard, slugify
from ..format.keys import Keyspace
from ..format.notes import Notes
from ..format.records import (
    Lifecycle,
    Mark,
    card_record,
    instance_record,
    is_cordoned,
    own_record,
    read_lifecycle,
    rewritten,
)
from ..format.stored_card import card_json, with_taints
from ..format.taints import checked_taints, topology_taints
from ..format.validation import checked_card

MAX_ADAPTERS = 10_000
MAX_ADAPTER_NAME = 256
MAX_LIFECYCLE_BYTES = 64 * 1024
# etcd's default request limit, less room for the records that are written with the card.
MAX_CARD_BYTES = 1400 * 1024


class _Adapter(NamedTuple):
    suffix: str
    record: bytes


@dataclass(frozen=True)
class Desired:
    """All that one worker's keys should hold. Every value of it is valid, and within the limits.

    A `with_` method gives a new value or raises `InvalidInput`. The parts that it leaves alone stay the same objects.
    """

    name: str
    lifecycle: Lifecycle
    card: ModelCard | None = None  # Without taints, which the lifecycle holds.
    card_record: bytes = b""
    adapters: Mapping[str, _Adapter] = field(default_factory=dict)

    def with_lifecycle(self, **changes: Any) -> "Desired":
        try:
            record = own_record(msgspec.structs.replace(self.lifecycle, **changes))
            lifecycle = read_lifecycle(record)
        except (InvalidInput, TypeError, UnicodeError) as error:
            raise InvalidInput(f"the worker's state, labels or group are invalid: {error}") from None
        _check_size("the taints, labels and reason take", record, MAX_LIFECYCLE_BYTES)
        return replace(self, lifecycle=lifecycle)

    def with_taints(self, taints: Iterable[str]) -> "Desired":
        return self.with_lifecycle(taints=checked_taints(taints, self._topology_taints))

    def with_card(self, card: ModelCard) -> "Desired":
        """The worker keeps its taints, unless the card names some."""
        card = checked_card(card)
        taints = card.runtime_config.taints
        config = msgspec.structs.replace(card.runtime_config, taints=frozenset())
        card = msgspec.structs.replace(card, runtime_config=config)
        changed = self
        if (record := card_record(self.name, card_json(card))) != self.card_record:
            _check_size("the model card takes", record, MAX_CARD_BYTES)
            changed = replace(self, card=card, card_record=record)
            adapters = {name: changed._adapter(name, each.suffix) for name, each in self.adapters.items()}
            changed = replace(changed, adapters=adapters)
        return changed.with_taints(taints) if taints else changed

    def with_adapters(self, names: Iterable[str]) -> "Desired":
        if isinstance(names, str):
            raise InvalidInput(f"adapters are a set of names; for one, write {{{names!r}}}")
        wanted = set(names)
        if len(wanted) > MAX_ADAPTERS:
            raise InvalidInput(f"{len(wanted)} adapters are more than the limit of {MAX_ADAPTERS}")
        adapters = {name: each for name, each in self.adapters.items() if name in wanted}
        # Those that leave keep their keys too: a key that changed its name could not be hidden from readers.
        taken = {each.suffix for each in self.adapters.values()}
        for name in sorted(wanted - adapters.keys()):
            if not name.strip() or len(name) > MAX_ADAPTER_NAME:
                raise InvalidInput(f"an adapter's name must have 1 to {MAX_ADAPTER_NAME} characters")
            suffix = slugify(name)
            if not suffix or suffix in taken:  # Different names can have one slug.
                suffix += hashlib.blake2b(name.encode(), digest_size=6).hexdigest()
            taken.add(suffix)
            adapters[name] = self._adapter(name, suffix)
        return replace(self, adapters=adapters)

    def records(self, keys: Keyspace, mark: Mark | None, notes: Notes) -> dict[bytes, bytes]:
        """Every key and value, with the ones that make a worker first."""
        records = {keys.key("lifecycle", self.name): rewritten(own_record(self.lifecycle), notes)}
        if self.card is None:
            return records
        base = keys.key("mdc", self.name)
        taints = self.lifecycle.taints | self._topology_taints | (mark.taints if mark else frozenset())
        records[base] = with_taints(self.card_record, taints)
        if takes_traffic(self.lifecycle, mark):
            records[keys.key("instances", self.name)] = instance_record(self.name, self.lifecycle.url)
        records.update((base + b"/" + each.suffix.encode(), each.record) for each in self.adapters.values())
        return records

    @property
    def _topology_taints(self) -> frozenset[str]:
        return topology_taints(self.card.runtime_config.topology_domains if self.card else {})

    def _adapter(self, name: str, suffix: str) -> _Adapter:
        if self.card is None:
            raise InvalidInput("an adapter needs a base card; set the card first")
        lora = Lora(name, self.card.runtime_config.max_gpu_lora_count)
        card = msgspec.structs.replace(self.card, name=name, slug=suffix, aliases=(), lora=lora)
        return _Adapter(suffix, card_record(self.name, card_json(card), suffix))


def is_headless(lifecycle: Lifecycle) -> bool:
    return lifecycle.group is not None and lifecycle.group.headless


def takes_traffic(lifecycle: Lifecycle, mark: Mark | None) -> bool:
    """Whether a worker with a card should have an instance key."""
    return lifecycle.state == "ready" and not is_headless(lifecycle) and not is_cordoned(mark)


def _check_size(what: str, record: bytes, limit: int) -> None:
    if len(record) > limit:
        raise InvalidInput(
            f"{what} {len(record):,} bytes; the limit is {limit:,}, to fit etcd's request limit of 1.5 MiB"
        )
