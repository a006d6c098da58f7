"""A view as xDS resources, kept current at a cost that follows each change."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Set

from ...fleet.entries import Worker, names_of
from ...fleet.ready_models import ReadyModels
from ...fleet.shares import part_of
from ...fleet.snapshot import Snapshot
from ..http_workers import host_name
from . import envoy, proxyless
from .assignment import Assignment, Placement
from .endpoints import Addresses, Audience, endpoint_of, objection
from .resources import CLUSTERS, LISTENERS, key_of

MAX_NAME_BYTES = 512
"""A client lists every name in each ACK, so one huge name could silence it."""


class Table:
    """The resources of all clients with one view and one audience.

    `advance` and `readdress` work in steps, between which the caller may yield. Clients see none of that until
    `publish`. A name that is known keeps its clusters while it has no worker, so Envoy answers 503 and not 404.
    """

    def __init__(self, audience: Audience, addresses: Addresses) -> None:
        self.audience = audience
        self.hosts: dict[str, set[str]] = {}
        """The host names that need addresses, each with its workers."""
        self.touched_hosts: set[str] = set()
        """Those that may have come or gone. The caller clears it."""
        self.left_out: dict[str, str] = {}
        """A reason for each worker that has been left out anew. The caller clears it."""
        self.keys: Set[str] = frozenset()
        """Of the published names."""
        self.listed: set[str] = set()
        """The published names that have an endpoint."""
        self._addresses = addresses
        self._snapshot = Snapshot._of(0, ())
        self._ready = ReadyModels()
        self._known = Counter[str]()  # How many cards and manifests have each name.
        self._answering = defaultdict[str, set[str]](set)  # The routable workers that have each name.
        self._reasons: dict[str, str] = {}
        self._assignments: dict[str, Assignment] = {}
        self._touched: set[str] = set()
        self._orphans: set[str] = set()
        self._endpoints: dict[str, bytes] = {}
        self._clusters: dict[str, bytes] = {}
        self._all_clusters = self._routes = b""

    def advance(self, snapshot: Snapshot) -> Iterator[None]:
        older, self._snapshot = self._snapshot, snapshot
        changes, moved = snapshot.changes_since(older), set[str]()
        for name in changes.verdict_names():
            old, new = older.get(name), snapshot.get(name)
            self._ready.replace(old, new)
            self._count(names_of(new), names_of(old))
            if isinstance(old, Worker):
                self._withdraw(old, new if isinstance(new, Worker) else None)
            if isinstance(new, Worker):
                self._enrol(new)
            yield
        for name, manifest in changes.manifests.items():
            now, before = ({each.model} if each else set() for each in (manifest, older.manifests.get(name)))
            self._count(*(filter(snapshot._has_all_of, each) for each in (now, before)))
            moved |= now | before
        moved.update(model for _, model in self._ready.judge())
        yield from self._place(
            {*changes.added, *changes.updated}.union(*(self._answering.get(name, ()) for name in moved))
        )

    def readdress(self, hosts: Iterable[str]) -> Iterator[None]:
        return self._place([name for host in hosts for name in self.hosts.get(host, ())])

    def publish(self, departed: Callable[[], Set[str]]) -> set[str]:
        """Gives the keys whose endpoints have changed. `departed` gives the names to keep though nothing has them."""
        if not self._routes:
            self._count(kept := departed(), kept)
        ended = self._orphans and self._orphans - departed()
        touched, self._touched, relists, regroups = self._touched, set(), not self._routes, bool(ended)
        for name in touched:
            key, assignment = key_of(name), self._assignments[name]
            self._endpoints[key] = assignment.encode()
            if key not in self._clusters:
                self._clusters[key] = envoy.clusters(key, self.audience.has_engine_ca, self.audience.has_sessions)
                regroups = True
            if bool(assignment) != (name in self.listed):
                self.listed ^= {name}
                relists = True
        for name in list(ended):
            self._orphans.remove(name)
            del self._assignments[name], self._endpoints[key_of(name)], self._clusters[key_of(name)]
        if regroups:
            self.keys, self._all_clusters = frozenset(self._clusters), b"".join(self._clusters.values())
        if relists:
            self._routes = envoy.routes(self.listed)
        return set(map(key_of, touched))

    def endpoints(self, key: str) -> bytes:
        return self._endpoints.get(key) or Assignment(key).encode()

    def whole(self, type_url: str, names: Collection[str]) -> bytes:
        """The listeners, clusters or routes, of which a response must hold all."""
        if self.audience.kind == "envoy":
            return b"" if type_url == LISTENERS else self._all_clusters if type_url == CLUSTERS else self._routes
        make = {LISTENERS: proxyless.listener, CLUSTERS: proxyless.cluster}.get(type_url)
        return b"".join(map(make, sorted(names))) if make else b""

    def _count(self, gained: Iterable[str], lost: Iterable[str]) -> None:
        for name in filter(_fits, gained):
            self._known[name] += 1
            self._orphans.discard(name)
            if name not in self._assignments:
                self._assignments[name] = Assignment(key_of(name))
                self._touched.add(name)
        for name in filter(_fits, lost):
            self._known[name] -= 1
            if not self._known[name]:
                del self._known[name]
                self._orphans.add(name)

    def _withdraw(self, old: Worker, new: Worker | None) -> None:
        """It keeps its places under the names that it still has."""
        for name in names_of(old):
            _discard(self._answering, name, old.name)
        for name in filter(_fits, names_of(old) - names_of(new)):
            self._put(name, old.name, None)
        if host := host_name(old):
            self.touched_hosts.add(host)
            _discard(self.hosts, host, old.name)
        if not new:
            self._reasons.pop(old.name, None)

    def _enrol(self, worker: Worker) -> None:
        for name in names_of(worker):
            self._answering[name].add(worker.name)
        if host := host_name(worker):
            self.touched_hosts.add(host)
            if not objection(worker, self.audience):
                self.hosts.setdefault(host, set()).add(worker.name)

    def _place(self, workers: Iterable[str]) -> Iterator[None]:
        for worker in map(self._snapshot.workers.__getitem__, workers):
            reason, names = objection(worker, self.audience), names_of(worker)
            is_wanted = not reason and (worker.namespace, worker.model) in self._ready
            endpoint = endpoint_of(worker, self.audience, self._addresses) if is_wanted else None
            for name in filter(_fits, names):
                placement = endpoint and Placement(endpoint, part_of(worker, self._snapshot, name), worker.weight)
                self._put(name, worker.name, placement)
            if is_wanted and not endpoint and host_name(worker) in self._addresses:
                reason = "its host name doesn't resolve where `serve` runs"
            elif not (reason or all(map(_fits, names - {""}))):
                reason = f"only under a name that is longer than {MAX_NAME_BYTES} bytes"
            if self._reasons.pop(worker.name, "") != reason and reason:
                self.left_out[worker.name] = reason
            if reason:
                self._reasons[worker.name] = reason
            yield

    def _put(self, name: str, worker: str, placement: Placement | None) -> None:
        if self._assignments[name].put(worker, placement):
            self._touched.add(name)


def _fits(name: str) -> bool:
    return 0 < len(name.encode()) <= MAX_NAME_BYTES


def _discard(sets: dict[str, set[str]], key: str, member: str) -> None:
    if key in sets:
        sets[key].discard(member)
        if not sets[key]:
            del sets[key]
