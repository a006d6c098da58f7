"""The JSON that pydantic sees of a worker and a snapshot. It is whole, so each can be read back from it."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, defstruct
from msgspec.structs import asdict, fields, replace

from rollbook.discovery.format.cards import ModelCard, Role
from rollbook.discovery.format.records import Lifecycle, Mark
from rollbook.discovery.format.stored_card import card_json, read_card

from .entries import Exclusion, Group, Manifest, Worker, worker_fields
from .snapshot import Snapshot, Status


class WorkerDocument(Struct, kw_only=True):
    name: str
    id: str
    endpoint: str
    url: str
    model: str
    aliases: Sequence[str]
    role: Role
    taints: Sequence[str]
    adapters: Sequence[str]
    labels: Mapping[str, str]
    weight: float
    unconfirmed: bool
    card: ModelCard
    lifecycle: Lifecycle | None
    mark: Mark | None

    @classmethod
    def of(cls, worker: Worker) -> "WorkerDocument":
        records: dict[str, Any] = {"card": worker.card, "lifecycle": worker.lifecycle, "mark": worker.mark}
        return cls(**worker_fields(worker) | records, labels=worker.labels)

    def read(self) -> Worker:
        taints, adapters, card = frozenset(self.taints), frozenset(self.adapters), read_card(card_json(self.card))
        return Worker(self.name, self.url, taints, adapters, card, self.lifecycle, self.mark, self.unconfirmed)


_ExclusionFields: Any = defstruct(
    "_ExclusionFields",
    [(each.name, WorkerDocument | None if each.name == "worker" else each.type) for each in fields(Exclusion)],
)


class ExclusionDocument(_ExclusionFields):  # type: ignore[misc]
    @classmethod
    def of(cls, exclusion: Exclusion) -> "ExclusionDocument":
        return replace(cls(**asdict(exclusion)), worker=exclusion.worker and WorkerDocument.of(exclusion.worker))

    def read(self) -> Exclusion:
        return replace(Exclusion(**asdict(self)), worker=self.worker and self.worker.read())


class SnapshotDocument(Struct):
    revision: int
    status: Status
    error: str
    workers: list[WorkerDocument]
    excluded: list[ExclusionDocument]
    groups: list[Group]
    manifests: list[Manifest]

    @classmethod
    def of(cls, snapshot: Snapshot) -> "SnapshotDocument":
        listed = {name: [each[key] for key in sorted(each)] for name, each in snapshot._sections().items()}
        listed["workers"] = list(map(WorkerDocument.of, listed["workers"]))
        listed["excluded"] = list(map(ExclusionDocument.of, listed["excluded"]))
        return cls(snapshot.revision, snapshot.status, snapshot.error, **listed)

    def read(self) -> Snapshot:
        workers, excluded = map(WorkerDocument.read, self.workers), map(ExclusionDocument.read, self.excluded)
        snapshot = Snapshot._of(self.revision, [*workers, *excluded, *self.groups, *self.manifests])
        return replace(snapshot, status=self.status, error=self.error)
