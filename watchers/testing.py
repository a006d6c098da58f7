"""A fleet in memory, for unit tests of whatever routes."""

import asyncio
import itertools
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Unpack

import msgspec

from rollbook.discovery._support.latest import Latest
from rollbook.discovery.errors import InvalidInput, UnknownWorker
from rollbook.discovery.format.cards import ModelCard
from rollbook.discovery.format.frontends import Frontend
from rollbook.discovery.format.keys import Keyspace, Scope, check_model_name, check_namespace, manifest_name
from rollbook.discovery.format.manifests import Declaration, Split
from rollbook.discovery.format.notes import Claim, Notes
from rollbook.discovery.format.records import FORMAT, Mark, own_record
from rollbook.discovery.registrar.desired import Desired
from rollbook.discovery.registrar.registration import Options, Update, changed, first_desired

from .fleet.entries import Exclusion
from .fleet.selector import Selector
from .fleet.snapshot import Snapshot
from .join.join import Join
from .join.manifest_rule import judge_manifest
from .sources.narrowed import Dispatcher, Narrowed
from .sources.publisher import Publisher

__all__ = ["MemoryFleet"]

_KEYS = Keyspace()
_CLAIM = Claim("0", 0)


class MemoryFleet:
    """Pass it to `watch` in place of a connection.

    Each change makes the records that a registrar would store, and they go through the same join as etcd's.
    Every watch has the change when the call returns, also from another thread, as beside a test client.
    """

    def __init__(self) -> None:
        self._join = Join(_KEYS)
        self._workers: dict[str, Desired] = {}
        self._marks: dict[str, Mark] = {}
        self._stored: dict[str, dict[bytes, bytes]] = {}
        self._numbers = itertools.count(1)
        self._outage = ""
        self._lock = threading.Lock()
        self._watches: dict[Dispatcher, asyncio.AbstractEventLoop] = {}
        self.applied_revision, self.confirmed_at, self.lost = 0, time.time(), self._join.lost
        self.roll_call = Latest(0)
        self._view = Publisher(self)
        self._write({})

    @property
    def current(self) -> Snapshot:
        return self._view.current

    @property
    def unconfirmed_for(self) -> float:
        return time.time() - self.confirmed_at if self._outage else 0

    def add(
        self,
        card: ModelCard | str | None,
        *,
        url: str | None = None,
        endpoint: str = "default.backend.generate",
        **options: Unpack[Options],
    ) -> str:
        """Register a worker, and give its name. A model's name will do for a card. The options are `register`'s."""
        _refuse_unknown(options, Options.__annotations__)
        url = f"http://worker-{next(self._numbers)}.invalid" if url is None else url
        desired = first_desired(endpoint, ModelCard(name=card) if isinstance(card, str) else card, url, options)
        self._workers[desired.name] = desired
        self._store(desired.name)
        return desired.name

    def update(self, name: str, **changes: Unpack[Update]) -> None:
        """As `Registration.update`: `state="draining"`, `restarted=True` and so on."""
        _refuse_unknown(changes, Update.__annotations__)
        self._workers[name] = changed(self._worker(name), changes)
        self._store(name)

    def remove(self, name: str) -> None:
        """The worker vanishes. Unless it was draining or cordoned, its requests end with `WorkerLost`."""
        del self._workers[self._worker(name).name]
        self._store(name)

    def cordon(self, name: str, reason: str = "") -> None:
        self._marks[self._worker(name).name] = Mark(format=FORMAT, cordoned=True, reason=reason)
        self._store(name)

    def uncordon(self, name: str) -> None:
        self._marks.pop(self._worker(name).name, None)
        self._store(name)

    def declare(
        self, model: str, *, namespace: str = "default", min_ready: int = 1, splits: Mapping[str, float] | None = None
    ) -> None:
        """Store a manifest. `splits` has each percentage by its conditions, as in `{"label=version=v2": 5}`."""
        check_model_name(model)
        listed = tuple(Split(tuple(where.split()), percent) for where, percent in (splits or {}).items())
        record = msgspec.json.encode(Declaration(format=FORMAT, min_ready=min_ready, splits=listed))
        verdict = judge_manifest(manifest_name(check_namespace(namespace), model), namespace, model, record)
        if isinstance(verdict, Exclusion):
            raise InvalidInput(verdict.reason.partition(": ")[2])
        self._write({_KEYS.manifest_key(namespace, model): record})

    def disconnect(self) -> None:
        """As when etcd goes away: the view is `stale`, and shows no change until `reconnect`."""
        self._outage = "the fleet is disconnected"
        with self._lock:
            self._view.set_status("stale", self._outage)
        self._tell_the_watches()

    def reconnect(self) -> None:
        self._outage = ""
        self._write({})

    def check(self) -> None:
        """It is never closed."""

    @asynccontextmanager
    async def open_view(self, scope: Scope, where: Selector) -> AsyncIterator[Publisher]:
        """Each watch has a view of its own, which changes only on that watch's event loop."""
        with self._lock:
            dispatcher = Dispatcher(self._view)
            self._watches[dispatcher] = asyncio.get_running_loop()
        try:
            yield Narrowed(dispatcher, scope, where).view
        finally:
            del self._watches[dispatcher]

    def announcing(self, describe: Callable[[], Frontend], news: Latest[None]) -> AbstractAsyncContextManager[None]:
        """No drain looks here."""
        return nullcontext()

    def _worker(self, name: str) -> Desired:
        if name not in self._workers:
            raise UnknownWorker(f"no worker has the name {name!r}")
        return self._workers[name]

    def _store(self, name: str) -> None:
        mark, old = self._marks.get(name), self._stored.get(name, {})
        new = self._stored[name] = (
            self._workers[name].records(_KEYS, mark, Notes(_CLAIM)) if name in self._workers else {}
        )
        if mark:
            new[_KEYS.key("marks", name)] = own_record(mark)
        self._write({**dict.fromkeys(sorted(old.keys() - new.keys())), **new})

    def _write(self, records: Mapping[bytes, bytes | None]) -> None:
        """One transaction, in which None deletes."""
        with self._lock:
            for key, value in records.items():
                self._join.set(key, value)
            if not self._outage:
                while not self._join.settled:
                    self._view.stage(self._join.settle(100))
                self.applied_revision, self.confirmed_at = self.applied_revision + 1, time.time()
                self._view.publish(self.applied_revision)
        self._tell_the_watches()

    def _tell_the_watches(self) -> None:
        async def tell(dispatcher: Dispatcher) -> None:
            dispatcher.dispatch(self.current)

        for dispatcher, loop in self._watches.copy().items():
            if loop is asyncio._get_running_loop() or not loop.is_running():
                dispatcher.dispatch(self.current)
            else:
                asyncio.run_coroutine_threadsafe(tell(dispatcher), loop).result()


def _refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    if unknown := set(given) - set(known):
        raise TypeError(f"there is no option {min(unknown)!r}; there are {', '.join(known)}")
