"""Which prefill and decode workers can pass a KV cache between them, by the fields of Dynamo's cards."""

from collections.abc import Mapping
from typing import NamedTuple

from rollbook.discovery.format.taints import topology_taints

from .entries import Worker


class Reach(NamedTuple):
    """Where a worker stands, and where it wants its partner. Workers with the same one have the same partners."""

    namespace: str
    model: str
    topology: Mapping[str, str]
    domain: str | None
    preference: float | None
    """None where the domain is required. As in Dynamo, a policy that is only half stated is not relaxed."""

    @classmethod
    def of(cls, worker: Worker) -> "Reach":
        config = worker.runtime_config
        preference = config.kv_transfer_preferred_weight if config.kv_transfer_enforcement == "preferred" else None
        return cls(worker.namespace, worker.model, config.topology_domains, config.kv_transfer_domain, preference)

    def __hash__(self) -> int:
        return hash((self.namespace, self.model, frozenset(self.topology.items())))

    def meets(self, other: "Reach") -> bool:
        return self[:2] == other[:2] and self._admits(other) and other._admits(self)

    @property
    def own_domain(self) -> dict[str, str]:
        return {name: value for name, value in self.topology.items() if name == self.domain}

    @property
    def preferred_taints(self) -> dict[str, float]:
        return {} if self.preference is None else dict.fromkeys(topology_taints(self.own_domain), self.preference)

    def _admits(self, other: "Reach") -> bool:
        if self.domain is None or self.preference is not None:
            return True
        return self.domain in self.topology and self.topology[self.domain] == other.topology.get(self.domain)
