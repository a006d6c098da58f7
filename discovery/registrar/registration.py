"""`register`, and the handle that a worker changes its registration through."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from typing import Literal, TypedDict, cast

import anyio
import msgspec
from msgspec import UNSET, UnsetType

from .._support.tasks import ShieldedTask, background
from .._support.telemetry import tracer
from ..errors import AccessDenied, Closed, InvalidInput, RollbookError, Superseded, TooLarge, Unreachable
from ..etcd import Etcd
from ..etcd.leases import LeaseRenewer
from ..etcd.watching import KeyWatcher
from ..format.cards import ModelCard
from ..format.frozen import NOTHING
from ..format.keys import parse_endpoint
from ..format.membership import Membership
from ..format.records import FORMAT, Lifecycle, Mark, State, checked_weight, is_dynamo
from ..format.validation import checked_url, worker_id
from .desired import Desired, is_headless
from .namespace_guard import refuse_dynamo_namespace
from .own_mark import tend_own_mark
from .reconciler import Reconciler
from .worker_keys import keyspace

MAX_TTL = 24 * 3600


class Update(TypedDict, total=False):
    """What `Registration.update` takes."""

    card: ModelCard
    taints: Iterable[str]
    adapters: Iterable[str]
    state: State
    reason: str
    labels: Mapping[str, str]
    weight: float
    group: Membership | None
    counts_requests: bool
    in_flight: int | None
    counted_for: float
    restartable: bool
    topology: Mapping[str, str]
    finishing: bool
    caveats: tuple[str, ...]
    restarted: bool
    """The engine is a new process, so the worker gets a new incarnation."""


class Options(TypedDict, total=False):
    """What `register` takes beside the card and the URL."""

    id: str | int | None
    """Hex digits. By default it follows from the endpoint and the URL, and so survives restarts."""
    ttl: float | None
    """Seconds that the worker stays listed after its host is lost."""
    taints: Iterable[str]
    adapters: Iterable[str]
    state: State
    reason: str
    labels: Mapping[str, str]
    weight: float
    group: Membership | None
    topology: Mapping[str, str]
    """Where it stands, for selectors, until it has a card that says so."""


class Registration:
    """A registered worker.

    Each change returns True once it is stored. While etcd is away it returns False, and the change is
    stored when etcd is back. A change that raises has no effect.
    """

    def __init__(self, etcd: Etcd, reconciler: Reconciler) -> None:
        self.name = reconciler.desired.name
        self.endpoint, _, self.id = self.name.rpartition("/")
        self.etcd = etcd
        self._reconciler = reconciler

    def __repr__(self) -> str:
        return f"<Registration {self.name} {self.status}>"

    @property
    def status(self) -> Literal["registered", "retrying", "closed"]:
        return self._reconciler.report.value.status

    @property
    def error(self) -> RollbookError | None:
        """Why the status is not `registered`."""
        return self._reconciler.report.value.error

    @property
    def mark(self) -> Mark | None:
        """An operator's cordon and taints."""
        return self._reconciler.report.value.mark

    @property
    def lifecycle(self) -> Lifecycle:
        return self._reconciler.desired.lifecycle

    @property
    def taints(self) -> frozenset[str]:
        """The worker's own, without an operator's or the topology's."""
        return self.lifecycle.taints

    @property
    def adapters(self) -> frozenset[str]:
        return frozenset(self._reconciler.desired.adapters)

    @property
    def card(self) -> ModelCard | None:
        """The card, without its taints."""
        return self._reconciler.desired.card

    async def wait_for(self, condition: Callable[["Registration"], object], timeout: float | None = None) -> None:
        """Wait until the status, error or mark meets the condition. Raises `TimeoutError` after `timeout` seconds."""
        self.etcd.check()
        async with asyncio.timeout(timeout):
            await self._reconciler.report.until(lambda _: condition(self) or self.status == "closed")
        if not condition(self):
            raise Closed(f"{self.name} is no longer registered")

    async def set_taints(self, taints: Iterable[str]) -> bool:
        return await self.update(taints=taints)

    async def set_card(self, card: ModelCard) -> bool:
        """The worker keeps its taints, unless the card names some."""
        return await self.update(card=card)

    async def add_adapter(self, name: str) -> bool:
        return await self.update(adapters=self.adapters | {name})

    async def remove_adapter(self, name: str) -> bool:
        return await self.update(adapters=self.adapters - {name})

    async def withdraw(self, reason: str = "") -> bool:
        """Stop taking new requests, and stay listed."""
        return await self.update(state="draining", reason=reason)

    async def resume(self) -> bool:
        return await self.update(state="ready")

    def _note_crash(self, exit_status: int | None) -> None:
        """For the sidecar. The last words are stored with the next change, so that they and the state go together."""
        self._reconciler.crashes.note(self._reconciler.desired, exit_status)

    async def update(
        self,
        *,
        card: ModelCard | UnsetType = UNSET,
        taints: Iterable[str] | UnsetType = UNSET,
        adapters: Iterable[str] | UnsetType = UNSET,
        state: State | UnsetType = UNSET,
        reason: str | UnsetType = UNSET,
        labels: Mapping[str, str] | UnsetType = UNSET,
        weight: float | UnsetType = UNSET,
        group: Membership | UnsetType | None = UNSET,
        counts_requests: bool | UnsetType = UNSET,
        in_flight: int | UnsetType | None = UNSET,
        counted_for: float | UnsetType = UNSET,
        restartable: bool | UnsetType = UNSET,
        finishing: bool | UnsetType = UNSET,
        caveats: tuple[str, ...] | UnsetType = UNSET,
        restarted: bool = False,
    ) -> bool:
        """Make several changes that readers see together. What is already so is not written.

        While the worker is cordoned, give `in_flight` once and then at each change. Or else, if you only sample it,
        give with it as `counted_for` the `mark.recount` that you saw before the sample.
        """
        given = {
            "card": card,
            "taints": taints,
            "adapters": adapters,
            "state": state,
            "reason": reason,
            "labels": labels,
            "weight": weight,
            "group": group,
            "counts_requests": counts_requests,
            "in_flight": in_flight,
            "counted_for": counted_for,
            "restartable": restartable,
            "finishing": finishing,
            "caveats": caveats,
            "restarted": restarted,
        }
        changes = cast(Update, {name: value for name, value in given.items() if value is not UNSET})
        self.etcd.check()
        if self.status == "closed":
            raise self.error or Closed(f"{self.name} is no longer registered")
        before = self._reconciler.desired
        after = changed(before, changes)
        if "in_flight" in changes:
            self._reconciler.count_stands = "counted_for" not in changes
        version = self._reconciler.want(after)
        report = await self._reconciler.report.until(
            lambda report: report.attempted >= version or report.status == "closed"
        )
        if isinstance(report.error, Superseded):
            raise report.error
        if (refusal := self._reconciler.refusal) and refusal.undid(before, after):
            raise refusal.error
        return report.status == "registered"


def changed(desired: Desired, changes: Update) -> Desired:
    if "card" in changes:
        desired = desired.with_card(changes["card"])
    if "taints" in changes:
        desired = desired.with_taints(changes["taints"])
    if "adapters" in changes:
        desired = desired.with_adapters(changes["adapters"])
    fields = {name: value for name, value in changes.items() if name in _LIFECYCLE_FIELDS}
    if "weight" in changes:
        fields["weight"] = checked_weight(changes["weight"])
    if changes.get("restarted"):
        fields["incarnation"] = secrets.token_hex(6)
    if changes.get("state", desired.lifecycle.state) != desired.lifecycle.state:
        fields = {"reason": "", "since": round(time.time(), 3)} | fields
    desired = desired.with_lifecycle(**fields) if fields else desired
    lifecycle = desired.lifecycle
    if not is_headless(lifecycle):
        if not lifecycle.url:
            raise InvalidInput("a worker needs a URL, unless it is a headless member of a group")
        if lifecycle.state == "ready" and desired.card is None:
            raise InvalidInput("a ready worker needs a model card")
    return desired


_LIFECYCLE_FIELDS = frozenset(field.name for field in msgspec.structs.fields(Lifecycle)) - {"taints"}


def first_desired(endpoint: str, card: ModelCard | None, url: str, options: Options) -> Desired:
    endpoint, url = parse_endpoint(endpoint), url and checked_url(url)
    group = options.get("group")
    hex_id = worker_id(options.get("id"), endpoint, url, *((group.name, group.rank) if group else ()))
    now = time.time()
    lifecycle = Lifecycle(
        format=FORMAT, state="ready", since=round(now, 3), url=url, claimed=int(now * 1e6), counted_for=0
    )
    changes: Update = {name: value for name, value in options.items() if name not in ("id", "ttl")}  # type: ignore[assignment]
    changes["restarted"] = True
    if card is not None:
        changes["card"] = card
    return changed(Desired(f"{endpoint}/{hex_id}", lifecycle), changes)


@asynccontextmanager
async def register(
    etcd: Etcd,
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
) -> AsyncIterator[Registration]:
    """Register a worker on `namespace.component.endpoint` until the block ends.

    The block is entered once the worker is stored. Whatever etcd loses later is put back. If a newer
    process registers the same id, the block is cancelled and `Superseded` is raised.
    """
    etcd.check()
    options = Options(id=id, adapters=adapters, state=state, reason=reason, labels=labels, weight=weight, group=group)
    if topology:
        options["topology"] = topology
    if taints is not None:  # Else the card's own count.
        options["taints"] = taints
    desired = first_desired(endpoint, card, url, options)
    if ttl is None:
        ttl = etcd.settings.lease_ttl
    if not 0 < ttl <= MAX_TTL:
        raise InvalidInput(f"the TTL is {ttl:g} s; it must be above 0 and at most {MAX_TTL}")
    async with etcd.services.share(LeaseRenewer, etcd) as renewer, etcd.services.share(KeyWatcher, etcd) as key_watcher:
        reconciler = Reconciler(etcd, renewer, desired, math.ceil(ttl))
        try:
            async with background() as tasks:
                with ExitStack() as running:
                    with tracer.start_as_current_span("rollbook.register", attributes={"worker": desired.name}):
                        if not is_dynamo(url) and (url or card):
                            check = partial(refuse_dynamo_namespace, keys=keyspace(etcd), name=desired.name)
                            await etcd.attempt(check, etcd.settings.timeout)
                        running.enter_context(closing(ShieldedTask(tasks, reconciler.run)))
                        await _first_write(reconciler, etcd.settings.timeout)
                    running.enter_context(key_watcher.watching(reconciler.worker_keys.spans, reconciler.notice))
                    tasks.start_soon(tend_own_mark, etcd, desired.name, reconciler.report)
                    yield Registration(etcd, reconciler)
        finally:
            await reconciler.sign_off()


async def _first_write(reconciler: Reconciler, timeout: float) -> None:
    with anyio.move_on_after(timeout):
        await reconciler.report.until(
            lambda report: report.status == "registered" or isinstance(report.error, AccessDenied | TooLarge)
        )
    if reconciler.report.value.status != "registered":
        raise reconciler.report.value.error or Unreachable(f"etcd did not answer within {timeout:g} s")
