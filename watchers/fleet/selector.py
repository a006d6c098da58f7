"""Which workers a caller means. The library, the CLI, gRPC and the feeds all use this one definition."""

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_args

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.cards import Role
from rollbook.discovery.format.frozen import FrozenDict
from rollbook.discovery.format.taints import RESERVED_PREFIX, topology_taints

from .entries import Verdict, Worker, as_worker, duty_of

MAX_TERMS = 256
CONDITIONS = "model", "role", "weight_version", "label", "topology", "taint", "avoid", "prefer"
"""What may stand before the first `=` of a term."""

Facet = tuple[str, str]
"""A fact about a worker that a selector can require: a kind, and a value."""


@dataclass(frozen=True, kw_only=True)
class Selector:
    """Every condition that is given must hold."""

    model: str | None = None
    """What a request asks for: a model's name, one of its aliases, or an adapter."""
    role: Role | None = None
    weight_version: str | None = None
    """The version of the weights that the card tells. A worker that tells none never matches."""
    labels: Mapping[str, str] = field(default_factory=FrozenDict)
    topology: Mapping[str, str] = field(default_factory=FrozenDict)
    taints: Set[str] = frozenset()
    """Required. Matching is exact and case-sensitive."""
    avoid: Set[str] = frozenset()
    """A worker with any of these taints is left out."""
    prefer: Mapping[str, float] = field(default_factory=FrozenDict)
    """Weights by taint. They remove nobody: positive ones attract a pool's picks, negative ones repel."""

    def __post_init__(self) -> None:
        if isinstance(self.taints, str) or isinstance(self.avoid, str):
            raise InvalidInput("taints are a set of strings, not one string")
        for name, frozen in _COLLECTIONS.items():
            object.__setattr__(self, name, frozen(getattr(self, name)))
        if self.role not in (None, *get_args(Role)):
            raise InvalidInput(f"the role {self.role!r} is not one of {', '.join(get_args(Role))}")
        if not isinstance(self.weight_version, str | None) or self.weight_version == "":
            raise InvalidInput(f"the weight_version must be text that is not empty, not {self.weight_version!r}")
        if not all(map(math.isfinite, self.prefer.values())):
            raise InvalidInput("a preference's weight must be a finite number")
        if sum(len(getattr(self, name)) for name in _COLLECTIONS) > MAX_TERMS:
            raise InvalidInput(f"a selector may have at most {MAX_TERMS} conditions")

    @classmethod
    def parse(cls, terms: Iterable[str]) -> "Selector":
        """From conditions as `--where` takes them, such as `model=M` or `label=K=V`, and from `prefer=T:WEIGHT`."""
        single: dict[str, Any] = {}
        pairs: dict[str, dict[str, str]] = {"label": {}, "topology": {}}
        sets: dict[str, set[str]] = {"taint": set(), "avoid": set()}
        prefer: dict[str, float] = {}
        for term in terms:
            kind, _, value = term.partition("=")
            key, paired, wanted = value.partition("=")
            if kind in ("model", "role", "weight_version") and value:
                _set_once(single, kind, value)
            elif kind in pairs and paired:
                _set_once(pairs[kind], key, wanted)
            elif kind in sets and value:
                sets[kind].add(value)
            elif kind == "prefer" and (weighted := _weighted(value)):
                prefer[weighted[0]] = weighted[1]
            else:
                raise InvalidInput(
                    f"the condition {term!r} is not model=M, role=R, weight_version=V, label=K=V, topology=K=V,"
                    " taint=T, avoid=T or prefer=T:WEIGHT"
                )
        return cls(
            **single,
            labels=pairs["label"],
            topology=pairs["topology"],
            taints=sets["taint"],
            avoid=sets["avoid"],
            prefer=prefer,
        )

    def __str__(self) -> str:
        return " ".join(map(term, [*self.required, *self.forbidden])) or "any worker"

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.required, self.forbidden, frozenset(self.prefer.items())))

    @cached_property
    def required(self) -> tuple[Facet, ...]:
        return (
            *([("model", self.model)] if self.model is not None else []),
            *([("role", self.role)] if self.role is not None else []),
            *([("weight_version", self.weight_version)] if self.weight_version is not None else []),
            *sorted(("label", f"{key}={value}") for key, value in self.labels.items()),
            *sorted(("taint", f"{RESERVED_PREFIX}{key}={value}") for key, value in self.topology.items()),
            *sorted(("taint", taint) for taint in self.taints),
        )

    @cached_property
    def forbidden(self) -> tuple[Facet, ...]:
        return tuple(sorted(("avoid", taint) for taint in self.avoid))

    @property
    def narrows(self) -> bool:
        return bool(self.required or self.forbidden)

    def spares(self, model: str) -> bool:
        """Whether every worker of the model matches."""
        return not self.forbidden and self.required in ((), (("model", model),))

    def matches(self, worker: Worker) -> bool:
        return self.objection(worker) is None

    def judge(self, verdict: Verdict) -> bool | None:
        """Whether it matches. None if that depends on a card that it doesn't have yet, as while it loads."""
        if worker := as_worker(verdict):
            return self.matches(worker)
        lifecycle = verdict.lifecycle
        if lifecycle is None:
            return None if self.narrows else True
        taints = lifecycle.taints | (verdict.mark.taints if verdict.mark else frozenset())
        taints |= topology_taints(lifecycle.topology)
        known = {
            facet
            for facet in self.required
            if facet[0] == "taint" and (lifecycle.topology or not facet[1].startswith(RESERVED_PREFIX))
        }
        if (
            not self.labels.items() <= lifecycle.labels.items()
            or taints & self.avoid
            or any(taint not in taints for _, taint in known)
        ):
            return False
        return True if len(known) + len(self.labels) == len(self.required) else None

    def shows(self, verdict: Verdict) -> bool:
        """Whether a narrowed view holds it. Of one with no card, last words tell only the model and the role."""
        if worker := as_worker(verdict):
            return self.matches(worker)
        if not self.narrows:
            return True
        duty = duty_of(verdict)
        return bool(duty and not self.forbidden and {("model", duty[1]), ("role", duty[2])}.issuperset(self.required))

    def objection(self, worker: Worker) -> Facet | None:
        """The first condition that the worker fails."""
        for facet in self.required:
            if not _has(worker, *facet):
                return facet
        for facet in self.forbidden:
            if facet[1] in worker.taints:
                return facet
        return None

    def cost(self, worker: Worker) -> float:
        """What a pick multiplies the worker's load by. The formula is Dynamo's."""
        return math.exp(-math.tanh(sum(weight for taint, weight in self.prefer.items() if taint in worker.taints)))


_COLLECTIONS = {
    "labels": FrozenDict,
    "topology": FrozenDict,
    "prefer": FrozenDict,
    "taints": frozenset,
    "avoid": frozenset,
}
ANY = Selector()


def facets(worker: Worker) -> Iterator[Facet]:
    """Every facet that the worker has."""
    yield "role", worker.role
    if version := worker.weight_version:
        yield "weight_version", version
    for name in (worker.model, *worker.aliases, *worker.adapters):
        yield "model", name
    for taint in worker.taints:
        yield "taint", taint
    for key, value in worker.labels.items():
        yield "label", f"{key}={value}"


def _has(worker: Worker, kind: str, value: str) -> bool:
    if kind == "model":
        return value == worker.model or value in worker.adapters or value in worker.aliases
    if kind == "weight_version":
        return value == worker.weight_version
    if kind == "label":
        return any(f"{key}={label}" == value for key, label in worker.labels.items())
    return value in worker.taints if kind == "taint" else value == worker.role


def term(facet: Facet) -> str:
    return "=".join(facet).replace(f"taint={RESERVED_PREFIX}", "topology=", 1)


def _set_once(values: dict[str, Any], key: str, value: str) -> None:
    if values.setdefault(key, value) != value:
        raise InvalidInput(f"{key} can't be both {values[key]!r} and {value!r}; all conditions must hold")


def _weighted(text: str) -> tuple[str, float] | None:
    taint, _, weight = text.rpartition(":")
    try:
        return (taint, float(weight)) if taint else None
    except ValueError:
        return None
