"""What a snapshot holds: routable workers, exclusions and groups."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from rollbook.discovery._support.pydantic_field import PydanticField
from rollbook.discovery.format.cards import ModelCard, Role, RuntimeConfig
from rollbook.discovery.format.frozen import NOTHING
from rollbook.discovery.format.keys import scopes_of
from rollbook.discovery.format.manifests import Split
from rollbook.discovery.format.membership import Membership, group_name
from rollbook.discovery.format.records import LastWords, Lifecycle, Mark
from rollbook.discovery.format.stored_card import StoredCard

ExclusionState = Literal[
    "starting",
    "unhealthy",
    "paused",
    "draining",
    "gone",
    "cordoned",
    "waiting",  # Ready itself, in a group that is not.
    "headless",
    "incomplete",
    "invalid",
    "helper",
]
Failure = Literal["", "gone", "unhealthy"]
ModelKey = tuple[str, str]
"""A namespace, and a model's name."""
Duty = tuple[str, str, str]
"""A namespace, a model's name, and a role."""


class Worker(Struct, PydanticField, frozen=True, gc=False):
    """A worker with a valid card. The ones in `snapshot.workers` can take a request."""

    name: str
    url: str
    taints: frozenset[str]
    """Its own, its topology's and an operator's."""
    adapters: frozenset[str]
    stored_card: StoredCard
    lifecycle: Lifecycle | None = None
    """None for a worker that rollbook did not register."""
    mark: Mark | None = None
    unconfirmed: bool = False
    """etcd has lost the worker along with its other data, and it is given time to return."""

    @property
    def id(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def endpoint(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def namespace(self) -> str:
        return self.name.rsplit(".", 2)[0]

    @property
    def model(self) -> str:
        return self.stored_card.name

    @property
    def aliases(self) -> Sequence[str]:
        return self.stored_card.aliases

    @property
    def role(self) -> Role:
        return self.stored_card.role or "aggregated"

    @property
    def card(self) -> ModelCard:
        return self.stored_card.parsed

    @property
    def runtime_config(self) -> RuntimeConfig:
        return self.stored_card.runtime_config

    @property
    def weight_version(self) -> str | None:
        """From the card's `runtime_data`, with a whole number as text. None if the card doesn't tell."""
        if b"weight_version" not in self.stored_card.json:  # An index asks every worker, and parsing is dear.
            return None
        version = self.runtime_config.runtime_data.get("weight_version")
        return str(version) if type(version) in (str, int) else None

    @property
    def context_length(self) -> int | None:
        return self.stored_card.sizes[0] or None

    @property
    def labels(self) -> Mapping[str, str]:
        return self.lifecycle.labels if self.lifecycle else NOTHING

    @property
    def weight(self) -> float:
        """Its traffic beside the other workers of its split: an operator's, or else its own."""
        return (self.mark and self.mark.weight) or (self.lifecycle.weight if self.lifecycle else 1.0)

    @property
    def incarnation(self) -> str:
        return self.lifecycle.incarnation if self.lifecycle else ""

    @property
    def group(self) -> Membership | None:
        return self.lifecycle.group if self.lifecycle else None

    @classmethod
    def _document_type(cls) -> Any:
        from .documents import WorkerDocument

        return WorkerDocument


class Exclusion(Struct, PydanticField, frozen=True, gc=False):
    """Something stored that can't take a request: a worker, or a bad record, which its key names."""

    name: str
    state: ExclusionState
    reason: str
    url: str = ""
    worker: Worker | None = None
    """Present if the card is valid."""
    lifecycle: Lifecycle | None = None
    mark: Mark | None = None
    unconfirmed: bool = False
    owner: str = ""
    """For a bad record, the worker that it belongs to."""
    exposed: bool = False
    """It is cordoned, but has an instance record, by which Dynamo's frontends still route to it."""
    last_words: LastWords | None = None
    """What a worker that crashed has left behind. While it has a lifecycle, they are there."""

    @classmethod
    def _document_type(cls) -> Any:
        from .documents import ExclusionDocument

        return ExclusionDocument


class Capacity(Struct, frozen=True, gc=False):
    """Sums over the workers that state them."""

    max_num_seqs: int = 0
    total_kv_blocks: int = 0

    @classmethod
    def of(cls, worker: Worker) -> "Capacity":
        return cls(*worker.stored_card.sizes[1:])

    @classmethod
    def sum(cls, parts: Sequence["Capacity"]) -> "Capacity":
        return cls(
            min(2**64 - 1, sum(part.max_num_seqs for part in parts)),
            min(2**64 - 1, sum(part.total_kv_blocks for part in parts)),
        )


class Group(Struct, PydanticField, frozen=True, gc=False):
    """Workers that are routable only all together."""

    name: str
    """`namespace.component.endpoint:group`."""
    size: int
    launch: int
    members: tuple[str, ...]
    """Worker names by rank; empty where a rank is missing."""
    ready_members: int
    lacks: str
    """Empty while the group is ready."""
    capacity: Capacity
    failure: Failure = ""
    """The worst among its members. With one, no member can finish a request."""
    incarnation: str = ""
    """Changes when a member restarts or is replaced."""

    @property
    def ready(self) -> bool:
        return self.ready_members == self.size


class Manifest(Struct, PydanticField, frozen=True):
    """A model that an operator has declared."""

    name: str
    """Its key."""
    namespace: str
    model: str
    min_ready: int = 1
    """The routable workers that each role must keep. A group counts as one."""
    splits: tuple[Split, ...] = ()
    unconfirmed: bool = False
    """etcd has lost it along with its other data."""


Verdict = Worker | Exclusion
Entry = Worker | Exclusion | Group | Manifest

KINDS: dict[type, str] = {Worker: "workers", Exclusion: "excluded", Group: "groups", Manifest: "manifests"}
"""Each kind of entry, with the name of its section in a snapshot, in JSON and in gRPC. All share one space of names."""


def worker_fields(worker: Worker) -> dict[str, Any]:
    """What every rendering of a worker shows, under the same names: JSON, gRPC and the page."""
    card = worker.stored_card
    endpoint, _, hex_id = worker.name.rpartition("/")
    return {
        "name": worker.name,
        "id": hex_id,
        "endpoint": endpoint,
        "url": worker.url,
        "model": card.name,
        "aliases": card.aliases,
        "role": worker.role,
        "taints": sorted(worker.taints),
        "adapters": sorted(worker.adapters),
        "unconfirmed": worker.unconfirmed,
        "weight": worker.weight,
    }


def group_name_of(verdict: Verdict | None) -> str:
    """Empty for a worker that is in none."""
    if verdict and verdict.lifecycle and verdict.lifecycle.group:
        return group_name(verdict.name, verdict.lifecycle.group)
    return ""


def group_of(groups: Mapping[str, Group], verdict: Verdict) -> Group | None:
    name = group_name_of(verdict)
    return groups.get(name) if name else None


def duty(worker: Worker) -> Duty:
    """Workers with the same duty can stand in for each other."""
    return worker.namespace, worker.model, worker.role


def duty_of(verdict: Verdict) -> Duty | None:
    """By its card, or else by its last words."""
    if worker := as_worker(verdict):
        return duty(worker)
    words = last_words_of(verdict)
    return (namespace_of(verdict.name), words.model, words.role) if words and words.model else None


def names_of(verdict: Verdict | None) -> set[str]:
    """What a request can call its model, by its card or else by its last words."""
    if verdict and (worker := as_worker(verdict)):
        return {worker.model, *worker.aliases, *worker.adapters}
    return {last[1]} if verdict and (last := duty_of(verdict)) else set()


def namespace_of(name: str) -> str:
    """Of a worker, or of a bad record's key. Empty if that names none."""
    return next((scope[0] for scope in scopes_of(name) if scope), "")


def last_words_of(verdict: Verdict) -> LastWords | None:
    if verdict.lifecycle:
        return verdict.lifecycle.last_words
    return verdict.last_words if isinstance(verdict, Exclusion) else None


def address_of(verdict: Verdict) -> str:
    """For people: its URL, or the one that it had when it crashed."""
    return verdict.url or (words.url if (words := last_words_of(verdict)) else "")


def since(verdict: Verdict) -> float | None:
    """When the worker entered its state, if its records tell."""
    if isinstance(verdict, Exclusion):
        if verdict.state == "cordoned" and verdict.mark:
            return verdict.mark.since or None
        if verdict.last_words:
            return verdict.last_words.time
        if verdict.mark and has_departed(verdict):
            return verdict.mark.gone_since or None
    return (verdict.lifecycle and verdict.lifecycle.since) or None


def declaration(manifest: Manifest) -> str:
    splits = (f"{split.percent:g}% to {' '.join(split.where)}" for split in manifest.splits)
    return ", ".join((f"min_ready {manifest.min_ready}", *splits))


def unit_of(verdict: Verdict) -> str:
    return group_name_of(verdict) or verdict.name


def units_by_role(workers: Iterable[Worker]) -> dict[Role, set[str]]:
    """The names of what can stand in for each other: single workers, and whole groups."""
    units: dict[Role, set[str]] = {}
    for worker in workers:
        units.setdefault(worker.role, set()).add(unit_of(worker))
    return units


def own_and_group_names(verdict: Verdict) -> set[str]:
    """What a frontend reports that it still uses."""
    return {verdict.name, group_name_of(verdict)} - {""}


def incarnation_of(verdict: Verdict | None) -> str:
    return verdict.lifecycle.incarnation if verdict and verdict.lifecycle else ""


def as_worker(verdict: Verdict) -> Worker | None:
    return verdict if isinstance(verdict, Worker) else verdict.worker


def state_of(verdict: Verdict) -> str:
    return "ready" if isinstance(verdict, Worker) else verdict.state


def unapplied_taints(verdict: Verdict) -> frozenset[str]:
    """The operator's taints that a Dynamo worker has overwritten in its card, so that Dynamo's routers miss them."""
    worker = as_worker(verdict)
    return worker.taints - worker.stored_card.taints if worker and worker.mark and not worker.lifecycle else frozenset()


def failure_of(verdict: Verdict | None) -> Failure:
    """Why the worker's engine can't finish the requests that it has, if it can't."""
    if verdict is None:
        return "gone"
    if isinstance(verdict, Worker) or (verdict.lifecycle and verdict.lifecycle.finishing):
        return ""
    return "unhealthy" if verdict.state == "unhealthy" else "gone" if verdict.state in ("gone", "starting") else ""


def is_foreign(verdict: Verdict | None) -> bool:
    """It is registered, and not by rollbook."""
    return verdict is not None and verdict.lifecycle is None and not has_departed(verdict)


def has_departed(entry: Entry | None) -> bool:
    """The worker has gone, and left only an operator's mark or its last words behind."""
    return isinstance(entry, Exclusion) and entry.state == "gone" and entry.lifecycle is None
