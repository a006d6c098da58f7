"""Whether each model can serve, by Dynamo's rule."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import lru_cache

import msgspec
from msgspec import Struct

from rollbook.discovery._support.cache import ParseCache
from rollbook.discovery._support.decoding import raw_fields
from rollbook.discovery._support.pydantic_field import PydanticField
from rollbook.discovery.format.cards import Role
from rollbook.discovery.format.stored_card import read_card

from .declared import by_model
from .entries import Capacity, ModelKey, Worker, names_of, units_by_role
from .index import matching
from .kv_transfer import Reach
from .selector import ANY, Selector
from .snapshot import Snapshot

# These differ between workers by design.
_PER_WORKER = {
    "taints",
    "topology_domains",
    "stable_routing_id",
    "data_parallel_start_rank",
    "disaggregated_endpoint",
    "total_kv_blocks",
}
_TAKEN_APART = "runtime_config", "runtime_data"
_EMPTY = ("no worker is routable",)
_Summary = frozenset[tuple[str, int]]
_PATH = re.compile(rb'"path":"[^"]*"')


class Model(Struct, PydanticField, frozen=True):
    """One model in one namespace."""

    namespace: str
    name: str
    ready: bool
    lacks: tuple[str, ...]
    roles: Mapping[Role, int]
    """Routable workers by role."""
    capacity: Capacity
    differing: tuple[str, ...]
    """Card fields on which workers of one role disagree, as they do during a rollout."""
    min_ready: int | None = None
    """None for a model that is not declared."""
    below_minimum: tuple[str, ...] = ()
    """A line for each role that has fewer workers than that. The model may be ready all the same."""


def models(snapshot: Snapshot, where: Selector = ANY) -> list[Model]:
    """Every model that has a card or is declared, judged by the workers that match."""
    live, idle = (by_model(snapshot, each) for each in _live_and_idle(snapshot, where))
    # Where some of a model's workers may be out of sight, it can't be said to have too few.
    minimums = {
        (each.namespace, each.model): each.min_ready
        for each in snapshot.manifests.values()
        if snapshot._has_all_of(each.model) and where.spares(each.model)
    }
    return [
        _judge(*key, live.get(key, []), idle.get(key, []), minimums.get(key))
        for key in sorted(live.keys() | idle.keys() | minimums.keys())
    ]


def model_names(snapshot: Snapshot, where: Selector = ANY) -> list[str]:
    """What a request can ask for now, as `/v1/models` lists it: the ready models, their aliases and their adapters."""
    ready = ready_models(snapshot, where)
    serving = (each for each in matching(snapshot, where).values() if (each.namespace, each.model) in ready)
    return sorted({name for each in serving for name in names_of(each)})


def ready_models(snapshot: Snapshot, where: Selector = ANY) -> set[ModelKey]:
    """By namespace and name. It costs far less than `models`."""
    live, idle = (by_model(snapshot, (kind[0] for kind in alike(each))) for each in _live_and_idle(snapshot, where))
    return {key for key, workers in live.items() if not _fewest_lacks(workers, idle.get(key, []))}


def likeness(worker: Worker) -> Hashable:
    """All that `_lacks` reads of a worker. A model is as ready with one such worker as with many."""
    card = worker.stored_card
    return worker.endpoint, card.role, _kinds[card.json], card.role in ("prefill", "decode") and Reach.of(worker)


def alike(workers: Iterable[Worker]) -> list[list[Worker]]:
    """In lists whose workers have the same names and likeness."""
    kinds = defaultdict[Hashable, list[Worker]](list)
    for each in workers:
        card = each.stored_card
        kinds[card.name, card.aliases, each.adapters, likeness(each)].append(each)
    return list(kinds.values())


def _live_and_idle(snapshot: Snapshot, where: Selector) -> tuple[Iterable[Worker], Iterable[Worker]]:
    live = matching(snapshot, where).values() if where.narrows else snapshot.workers._trie.values()
    return live, filter(where.matches, snapshot._idle_workers())


def _fewest_lacks(live: list[Worker], idle: list[Worker]) -> tuple[str, ...]:
    """An alias may stand for several models, and one that is ready will do."""
    names = sorted({each.model for each in live})
    return min((_lacks_of(model, live, idle) for model in names), key=len, default=_EMPTY)


def _judge(namespace: str, name: str, live: list[Worker], idle: list[Worker], min_ready: int | None) -> Model:
    lacks = _fewest_lacks(live, idle)
    fields: dict[Role, set[_Summary]] = {}
    for worker in live:
        fields.setdefault(worker.role, set()).add(_summaries[worker.stored_card.json])
    differing = {name for sets in fields.values() for name, _ in frozenset.union(*sets) - frozenset.intersection(*sets)}
    roles = dict(sorted(Counter(worker.role for worker in live).items()))
    return Model(
        namespace,
        name,
        not lacks,
        lacks,
        roles,
        Capacity.sum([Capacity.of(worker) for worker in live]),
        tuple(sorted(differing)),
        min_ready,
        tuple(_below(min_ready, live, idle)) if min_ready else (),
    )


def _below(min_ready: int, live: list[Worker], idle: list[Worker]) -> Iterator[str]:
    units = units_by_role(live)
    for role in sorted({*units, *(each.role for each in idle)}):
        if (count := len(units.get(role, ()))) < min_ready:
            yield f"below its minimum: {count} of {min_ready} {role} workers"
    if not (live or idle):
        yield f"below its minimum: 0 of {min_ready} workers"


def _lacks_of(model: str, *live_and_idle: list[Worker]) -> tuple[str, ...]:
    live, idle = ([each for each in workers if each.model == model] for workers in live_and_idle)
    return tuple(dict.fromkeys(_lacks(live, idle)))


def _lacks(live: list[Worker], idle: list[Worker]) -> Iterator[str]:
    if any(worker.stored_card.role is None for worker in (*live, *idle)):
        return  # A card from before roles existed reduces the rule to the check above.
    served = {worker.role for worker in live}
    for role in sorted({worker.role for worker in idle} - served):
        yield f"no {role} worker is routable"
    sets = set()
    for worker in live:
        kind = _kinds[worker.stored_card.json]
        sets.add((worker.role, worker.endpoint, kind.model_type))
        if kind.needs and not any(served.issuperset(option) for option in kind.needs):
            yield f"{worker.role} needs {' or '.join(' and '.join(option) for option in kind.needs)}"
    if served >= {"prefill", "decode"}:
        prefills, decodes = ({Reach.of(each) for each in live if each.role == role} for role in ("prefill", "decode"))
        if not any(prefill.meets(decode) for prefill in prefills for decode in decodes):
            yield "no prefill worker has a decode worker within its kv_transfer_domain"
    for role, count in sorted(Counter(role for role, _, _ in sets).items()):
        if count > 1 and role != "aggregated":
            yield f"{role} is served by {count} different endpoints or model types, and may have only one"


class _Kind(Struct, frozen=True, gc=False):
    """The fields of a card that readiness goes by."""

    model_type: str
    needs: tuple[tuple[str, ...], ...] = ()


def _summarize(json: bytes) -> _Summary:
    """Replicas' cards mostly differ only in what is left out here, so few are parsed whole."""
    card = raw_fields.decode(json)
    config = raw_fields.decode(card.get("runtime_config", b"{}"))
    for name in _PER_WORKER:
        config.pop(name, None)
    return _summaries_of_alike[msgspec.json.encode({**card, "runtime_config": config})]


def _summarize_whole(json: bytes) -> _Summary:
    stored = read_card(json)
    card = stored.parsed
    config = card.runtime_config
    fields = msgspec.structs.asdict(card) | msgspec.structs.asdict(config)
    fields |= {f"runtime_data.{name}": value for name, value in config.runtime_data.items()}
    fields["context_length"] = stored.sizes[0]
    # A file's path is the worker's own; its checksum is the model's.
    encoded = (
        (name, hash(_PATH.sub(b"", msgspec.json.encode(value, order="deterministic"))))
        for name, value in fields.items()
        if value is not None and name not in _TAKEN_APART and name not in _PER_WORKER
    )
    return _shared(frozenset(encoded))


@lru_cache(maxsize=256)
def _shared(summary: _Summary) -> _Summary:
    return summary


# A page asks every second. The JSON is the workers' own, so the cache adds little while they live.
_summaries = ParseCache(_summarize, 64 << 20)
_summaries_of_alike = ParseCache(_summarize_whole, 1 << 20)
_kinds = ParseCache(msgspec.json.Decoder(_Kind).decode, 64 << 20)
