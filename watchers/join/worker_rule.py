"""Whether one worker is routable, from its own records alone."""

from msgspec import Struct

from rollbook.discovery.format.notes import KeptMark, adapter_digest, effective_mark
from rollbook.discovery.format.records import LastWords, Lifecycle, Mark, is_cordoned
from rollbook.discovery.format.stored_card import StoredCard

from ..fleet.entries import Exclusion, ExclusionState, Verdict, Worker

NONE: frozenset[str] = frozenset()


class Invalid(Struct, frozen=True, gc=False):
    reason: str


class Parked(Struct, frozen=True, gc=False):
    """An instance that a cordon has put a placeholder over."""

    url: str


class Records(Struct, gc=False):
    """What is stored under one worker's name."""

    name: str
    url: str | Parked | Invalid | None = None
    card: StoredCard | Invalid | None = None
    lifecycle: Lifecycle | None = None
    last_words: LastWords | None = None
    """What the lifecycle's key holds in place of one."""
    mark: Mark | None = None
    kept: KeptMark | None = None
    seniority: int = 0
    adapters: dict[str, str] | None = None
    """Names by key suffix."""
    hidden_adapters: frozenset[str] = NONE
    adapter_names: frozenset[str] | None = NONE
    """None when the two above have changed, so that other updates don't pay for them."""

    @property
    def has_worker(self) -> bool:
        return not (self.url is None and self.card is None and self.lifecycle is None)


def judge(records: Records) -> Verdict | None:
    name, url, card, lifecycle, mark = (
        records.name,
        records.url,
        records.card,
        records.lifecycle,
        records.mark if records.kept is None else effective_mark(records.mark, records.kept),
    )
    address = (
        url if isinstance(url, str) else url.url if isinstance(url, Parked) else lifecycle.url if lifecycle else ""
    )
    worker = None
    if isinstance(card, StoredCard):
        if records.adapter_names is None:
            records.adapter_names = frozenset(
                adapter
                for suffix, adapter in (records.adapters or {}).items()
                if not (records.hidden_adapters and adapter_digest(suffix) in records.hidden_adapters)
            )
        # A Dynamo worker that sets its taints overwrites the operator's in the card, but not in the mark.
        taints = card.taints | mark.taints if mark else card.taints
        worker = Worker(name, address, taints, records.adapter_names, card, lifecycle, mark)
    objection = _objection(records, mark)
    if objection is None:
        return worker
    exposed = is_cordoned(mark) and lifecycle is None and isinstance(url, str)
    state, reason = objection
    reason = f"{reason}; but its instance is back, so Dynamo's frontends still route to it" if exposed else reason
    words = None if records.has_worker else records.last_words
    return Exclusion(name, state, reason, address, worker, lifecycle, mark, exposed=exposed, last_words=words)


def _objection(records: Records, mark: Mark | None) -> tuple[ExclusionState, str] | None:
    url, card, lifecycle = records.url, records.card, records.lifecycle
    if isinstance(card, Invalid):
        return "invalid", card.reason
    if isinstance(url, Invalid):
        return "invalid", url.reason
    if lifecycle and lifecycle.state != "ready":
        return lifecycle.state, lifecycle.reason or f"the worker says that it is {lifecycle.state}"
    if records.last_words and not records.has_worker:
        return "gone", str(records.last_words)
    if mark and not records.has_worker:
        return "gone", "only an operator's mark is left; it applies again if the worker returns"
    if mark and mark.cordoned:
        return "cordoned", mark.reason or "an operator cordoned it"
    if isinstance(url, Parked):
        return "cordoned", "its cordon was lifted only in part, as by rollbook 0.1.0; uncordon it again"
    if lifecycle and (group := lifecycle.group) and group.headless:
        return "headless", f"rank {group.rank} of {group.name} is headless, and takes no traffic"
    if card is None:
        if url is None and lifecycle is None and not records.adapters:
            return None
        if ".worker_kv_query_source_" in records.name:
            return "helper", "a helper endpoint of a Dynamo worker; it serves no model"
        return "incomplete", "it has no base model card"
    if url is None:
        return "incomplete", "it has a model card but no instance record; it is starting, or has withdrawn"
    return None
