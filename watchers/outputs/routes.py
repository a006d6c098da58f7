"""What each proxy that routes by path is given: a route for every model, alias and adapter."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from rollbook.discovery.format.cards import slugify

from ..fleet.entries import Worker, names_of
from ..fleet.readiness import alike, ready_models
from ..fleet.shares import shares
from ..fleet.snapshot import Snapshot
from .http_workers import Location, by_name, http_workers
from .options import RenderOptions

ANSWERING_ROLES = "aggregated", "decode"
"""Prefill and encode workers can't answer by themselves."""
ENGINE_CONTROLS = "/v1/+(un)?load_lora_adapter/*"
"""vLLM keeps these among its public routes."""
_HEAVIEST = 1_000_000
# nginx before 1.23.2 can't match a longer location.
_LONGEST_PREFIX = 250


class Backend(Struct, frozen=True, gc=False):
    worker: Worker
    location: Location
    share: float


class Route(NamedTuple):
    model: str
    """What a request asks for."""
    id: str
    """A name for it that is safe in any syntax."""
    prefix: str
    servers: Sequence[Backend]
    """Those that are due any traffic. With none, the proxy must answer 503."""

    def weights(self, heaviest: int = _HEAVIEST) -> list[int]:
        """The shares as whole numbers, which are all 1 if they are equal."""
        distinct = {each.share for each in self.servers}
        scale = heaviest / max(distinct, default=1)
        weights = {share: round(share * scale) or 1 for share in distinct}
        if set(weights.values()) == {heaviest}:
            return [1] * len(self.servers)
        return [weights[each.share] for each in self.servers]


def routes(
    snapshot: Snapshot, options: RenderOptions, objection: Callable[[Location], str] | None = None
) -> list[Route]:
    """In the order of their names. `objection` says why the proxy can't call a worker, if it can't."""
    roles = (options.role,) if options.role else ANSWERING_ROLES
    # Workers are many and their kinds are few, so all that a kind has in common is judged once.
    kinds = alike(by_name(snapshot))
    sample = Snapshot._of(0, [*(kind[0] for kind in kinds), *snapshot.excluded.values()])
    ready, serving = ready_models(sample), defaultdict[str, list[Worker]](list)
    locations: dict[str, Location] = {}
    for kind in kinds:
        if kind[0].role in roles and (kind[0].namespace, kind[0].model) in ready:
            usable = []
            for worker, location in http_workers(kind, options.left_out, objection):
                usable.append(worker)
                locations[worker.name] = location
            for name in names_of(kind[0]):
                serving[name] += usable
    declared = (each.model for each in snapshot.manifests.values() if snapshot._has_all_of(each.model))
    found = []
    for name in sorted(options.departed.union(declared, *map(names_of, sample.verdicts())) - {""}):
        due = zip(serving[name], shares(snapshot, serving[name], name).values(), strict=True)
        servers = [Backend(worker, locations[worker.name], share) for worker, share in due if share]
        found.append(Route(name, safe_id(name), route_prefix(name), servers))
    return found


def short_routes(snapshot: Snapshot, options: RenderOptions, objection: Callable[[Location], str]) -> list[Route]:
    """For proxies that limit a line's length, and would refuse the whole file."""
    found = routes(snapshot, options, objection)
    too_long = {each.id for each in found if len(each.prefix) > _LONGEST_PREFIX}
    options.left_out.update(dict.fromkeys(too_long, f"its route is longer than {_LONGEST_PREFIX} characters"))
    return [each for each in found if each.id not in too_long]


def safe_id(name: str) -> str:
    return f"{slugify(name)[:40]}-{hashlib.blake2b(name.encode(), digest_size=6).hexdigest()}"


def route_prefix(model: str) -> str:
    """A plain name stands as it is. In any other, each unusual byte is `~` and two hex digits."""
    is_plain = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", model, re.ASCII)
    return f"/models/{model if is_plain else spelled_name(model)}"


def spelled_name(model: str) -> str:
    return re.sub(r"[^\w-]", spelled_out, model, flags=re.ASCII)


def spelled_out(unusual: re.Match[str]) -> str:
    return "".join(f"~{byte:02x}" for byte in unusual[0].encode())
