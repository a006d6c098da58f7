"""What a snapshot holds: routable workers, exclusions and groups."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from rollbook.discovery.format.cards import NOTHING, ModelCard, Role, RuntimeConfig
from rollbook.discovery.format.membership import Membership
from rollbook.discovery.format.records import Lifecycle, Mark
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


class Worker(Struct, frozen=True, gc=False):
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
        return self.stored_card.parsed.runtime_config

    @property
    def labels(self) -> Mapping[str, str]:
        return self.lifecycle.labels if self.lifecycle else NOTHING

    @property
    def incarnation(self) -> str:
        return self.lifecycle.incarnation if self.lifecycle else ""

    @property
    def group(self) -> Membership | None:
        return self.lifecycle.group if self.lifecycle else None


class Exclusion(Struct, frozen=True, gc=False):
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


class Capacity(Struct, frozen=True, gc=False):
    """Sums over the workers that state them."""

    max_num_seqs: int = 0
    total_kv_blocks: int = 0

    @classmethod
    def of(cls, config: RuntimeConfig) -> "Capacity":
        ranks = config.data_parallel_size  # A card states the figures of one rank.
        return cls((config.max_num_seqs or 0) * ranks, (config.total_kv_blocks or 0) * ranks)

    @classmethod
    def sum(cls, parts: Sequence["Capacity"]) -> "Capacity":
        return cls(
            min(2**64 - 1, sum(part.max_num_seqs for part in parts)),
            min(2**64 - 1, sum(part.total_kv_blocks for part in parts)),
        )


class Group(Struct, frozen=True, gc=False):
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

    @property
    def ready(self) -> bool:
        return self.ready_members == self.size


Verdict = Worker | Exclusion
Entry = Worker | Exclusion | Group


def group_name(worker_name: str, membership: Membership) -> str:
    return f"{worker_name.rpartition('/')[0]}:{membership.name}"


def group_of(groups: Mapping[str, Group], verdict: Verdict) -> Group | None:
    membership = verdict.lifecycle.group if verdict.lifecycle else None
    return groups.get(group_name(verdict.name, membership)) if membership else None


def duty(worker: Worker) -> tuple[str, str, str]:
    """Workers with the same duty can stand in for each other."""
    return worker.namespace, worker.model, worker.role


def as_worker(verdict: Verdict) -> Worker | None:
    return verdict if isinstance(verdict, Worker) else verdict.worker


def state_of(verdict: Verdict) -> str:
    return "ready" if isinstance(verdict, Worker) else verdict.state
