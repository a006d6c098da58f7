"""What each proxy that routes by path is given: a route for every model, alias and adapter."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rollbook.discovery.format.cards import slugify

from ..fleet.entries import Worker, duty_of
from ..fleet.readiness import ready_models
from ..fleet.shares import shares
from ..fleet.snapshot import Snapshot
from .http_workers import Location, http_workers
from .options import Options

ANSWERING_ROLES = "aggregated", "decode"
"""Prefill and encode workers can't answer by themselves."""
_HEAVIEST = 1_000_000
# nginx before 1.23.2 can't match a longer location.
_LONGEST_PREFIX = 250


class Server(NamedTuple):
    worker: Worker
    location: Location
    share: float


class Route(NamedTuple):
    model: str
    """What a request asks for."""
    id: str
    """A name for it that is safe in any syntax."""
    prefix: str
    servers: Sequence[Server]
    """Those that are due any traffic. With none, the proxy must answer 503."""

    def weights(self, heaviest: int = _HEAVIEST) -> list[int]:
        """The shares as whole numbers, which are all 1 if they are equal."""
        scale = heaviest / max((each.share for each in self.servers), default=1)
        weights = [round(each.share * scale) or 1 for each in self.servers]
        return [1] * len(weights) if min(weights, default=0) == heaviest else weights


def routes(snapshot: Snapshot, options: Options, objection: Callable[[Location], str] | None = None) -> list[Route]:
    """In the order of their names. `objection` says why the proxy can't call a worker, if it can't."""
    roles = (options.role,) if options.role else ANSWERING_ROLES
    ready = ready_models(snapshot)
    serving = defaultdict[str, list[tuple[Worker, Location]]](list)
    for worker, location in http_workers(snapshot, options.left_out):
        if worker.role not in roles or (worker.namespace, worker.model) not in ready:
            continue
        if reason := objection and objection(location):
            options.left_out[worker.name] = reason
        else:
            for name in {worker.model, *worker.aliases, *worker.adapters}:
                serving[name].append((worker, location))
    found = []
    for name in sorted((_known_names(snapshot) | options.departed) - {""}):
        due = shares(snapshot, (worker for worker, _ in serving[name]), name)
        servers = [Server(worker, location, share) for worker, location in serving[name] if (share := due[worker.name])]
        found.append(Route(name, safe_id(name), route_prefix(name), servers))
    return found


def short_routes(snapshot: Snapshot, options: Options, objection: Callable[[Location], str]) -> list[Route]:
    """For proxies that limit a line's length, and would refuse the whole file."""
    found = routes(snapshot, options, objection)
    too_long = {each.id for each in found if len(each.prefix) > _LONGEST_PREFIX}
    options.left_out.update(dict.fromkeys(too_long, f"its route is longer than {_LONGEST_PREFIX} characters"))
    return [each for each in found if each.id not in too_long]


def _known_names(snapshot: Snapshot) -> set[str]:
    names = {each.model for each in snapshot.manifests.values() if snapshot._has_all_of(each.model)}
    names.update(duty[1] for each in snapshot.excluded.values() if (duty := duty_of(each)))
    workers = [*snapshot.workers._trie.values(), *filter(None, (each.worker for each in snapshot.excluded.values()))]
    for model, aliases, adapters in {(each.model, each.aliases, each.adapters) for each in workers}:
        names.update((model,), aliases, adapters)
    return names


def safe_id(name: str) -> str:
    return f"{slugify(name)[:40]}-{hashlib.blake2b(name.encode(), digest_size=6).hexdigest()}"


def route_prefix(model: str) -> str:
    """A plain name stands as it is. In any other, each unusual byte is `~` and two hex digits."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", model, re.ASCII):
        model = re.sub(r"[^\w-]", spelled_out, model, flags=re.ASCII)
    return f"/models/{model}"


def spelled_out(unusual: re.Match[str]) -> str:
    return "".join(f"~{byte:02x}" for byte in unusual[0].encode())
