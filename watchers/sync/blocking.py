"""Connections, watches and registrations whose calls block.

Each connection runs its own event loop in a thread, so leases stay alive whatever the caller does.
"""

import operator
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, closing, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from rollbook import discovery
from rollbook.discovery import Closed, Credentials, Etcd, Membership, ModelCard, RollbookError
from rollbook.discovery._support.timing import DEFAULT_TIMING, Timing
from rollbook.discovery.format.frozen import NOTHING
from rollbook.discovery.format.records import Mark, State

from .. import watching
from ..fleet.selector import ANY, Selector
from ..fleet.snapshot import Snapshot
from ..sources import relay
from .portal import Portal

P = ParamSpec("P")
T = TypeVar("T")
AsyncSource = TypeVar("AsyncSource", Etcd, relay.Relay)


class Connection(Generic[AsyncSource]):
    """An async connection, and the thread that runs it until the block ends. Any other thread may call it."""

    def __init__(self, portal: Portal, source: AsyncSource) -> None:
        self.source: AsyncSource = source
        """The async connection, to pass to functions that `run` runs."""
        self._portal = portal

    def run(self, function: Callable[P, Coroutine[Any, Any, T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run any async function of rollbook, such as `cordon`, on this connection's loop."""
        self.source.home.check_process()
        return self._portal.call(partial(function, *args, **kwargs))

    def enter(self, scope: AbstractAsyncContextManager[T]) -> AbstractContextManager[T]:
        """Enter any async scope of rollbook on this connection's loop."""
        self.source.home.check_process()
        return self._portal.entered(scope)


@contextmanager
def _connected(scope: AbstractAsyncContextManager[AsyncSource]) -> Iterator[Connection[AsyncSource]]:
    with closing(Portal()) as portal, portal.entered(scope) as source:
        yield Connection(portal, source)


def connect(
    endpoints: str | None = None,
    *,
    timeout: float | None = None,
    key_prefix: str | None = None,
    credentials: Credentials | None = None,
    cache_dir: str | Path | None = None,
    timing: Timing = DEFAULT_TIMING,
) -> AbstractContextManager[Connection[Etcd]]:
    """The blocking form of the async `connect`."""
    return _connected(
        discovery.connect(
            endpoints,
            timeout=timeout,
            key_prefix=key_prefix,
            credentials=credentials,
            cache_dir=cache_dir,
            timing=timing,
        )
    )


def connect_relay(
    addresses: str | None = None, *, token: str | None = None, timeout: float = 120, cache_dir: str | Path | None = None
) -> AbstractContextManager[Connection[relay.Relay]]:
    """The blocking form of the async `connect_relay`."""
    return _connected(relay.connect_relay(addresses, token=token, timeout=timeout, cache_dir=cache_dir))


class Watch:
    """A fleet as it changes. Any number of threads can read it, and a slow one holds up nothing."""

    def __init__(self, connection: Connection[Etcd] | Connection[relay.Relay], fleet: watching.Watch) -> None:
        self.source = fleet
        """The async watch, to pass to functions that `Connection.run` runs."""
        self._connection = connection

    @property
    def current(self) -> Snapshot:
        self._connection.source.home.check_process()  # A forked copy would say `live` for ever.
        return self.source.current

    @property
    def confirmed_at(self) -> float:
        return self.source.confirmed_at

    def wait_for(self, condition: Callable[[Snapshot], object], timeout: float | None = None) -> Snapshot:
        """The condition runs in the connection's thread, so it must not block."""
        return self._connection.run(self.source.wait_for, condition, timeout)

    def __iter__(self) -> Iterator[Snapshot]:
        while True:
            yield (seen := self.current)
            if seen.status == "closed":
                return
            try:
                self.wait_for(partial(operator.is_not, seen))
            except Closed:
                if self.current.status != "closed":
                    raise


@contextmanager
def watch(
    connection: Connection[Etcd] | Connection[relay.Relay], scope: str | None = None, where: Selector = ANY
) -> Iterator[Watch]:
    """The blocking form of the async `watch`."""
    with connection.enter(watching.watch(connection.source, scope, where)) as fleet:
        yield Watch(connection, fleet)


def _blocking(
    method: Callable[Concatenate[discovery.Registration, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Registration", P], T]:
    """The method's blocking form, with the same parameters."""

    @wraps(method)
    def call(self: "Registration", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.connection.run(method, self.source, *args, **kwargs)

    return call


class Registration:
    """If a newer process takes the id, each change raises `Superseded`, and so does leaving the block."""

    def __init__(self, connection: Connection[Etcd], me: discovery.Registration) -> None:
        self.name, self.id, self.endpoint = me.name, me.id, me.endpoint
        self.connection = connection
        self.source = me

    @property
    def status(self) -> str:
        return self.source.status

    @property
    def error(self) -> RollbookError | None:
        return self.source.error

    @property
    def mark(self) -> Mark | None:
        return self.source.mark

    @property
    def card(self) -> ModelCard | None:
        return self.source.card

    @property
    def taints(self) -> frozenset[str]:
        return self.source.taints

    @property
    def adapters(self) -> frozenset[str]:
        return self.source.adapters

    def wait_for(self, condition: Callable[["Registration"], object], timeout: float | None = None) -> None:
        """Wait until the status, error or mark meets the condition, which must not block."""
        self.connection.run(self.source.wait_for, lambda _: condition(self), timeout)

    set_taints = _blocking(discovery.Registration.set_taints)
    set_card = _blocking(discovery.Registration.set_card)
    add_adapter = _blocking(discovery.Registration.add_adapter)
    remove_adapter = _blocking(discovery.Registration.remove_adapter)
    withdraw = _blocking(discovery.Registration.withdraw)
    resume = _blocking(discovery.Registration.resume)
    update = _blocking(discovery.Registration.update)


@contextmanager
def register(
    connection: Connection[Etcd],
    endpoint: str,
    card: ModelCard | None,
    *,
    url: str = "",
    id: str | int | None = None,
    ttl: float | None = None,
    taints: Iterable[str] | None = None,
    adapters: Iterable[str] = (),
    state: State = "ready",
    reason: str = "",
    labels: Mapping[str, str] = NOTHING,
    weight: float = 1,
    group: Membership | None = None,
    topology: Mapping[str, str] = NOTHING,
) -> Iterator[Registration]:
    """The blocking form of the async `register`."""
    scope = discovery.register(
        connection.source,
        endpoint,
        card,
        url=url,
        id=id,
        ttl=ttl,
        taints=taints,
        adapters=adapters,
        state=state,
        reason=reason,
        labels=labels,
        weight=weight,
        group=group,
        topology=topology,
    )
    with connection.enter(scope) as me:
        yield Registration(connection, me)
