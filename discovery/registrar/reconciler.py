"""Makes etcd hold a worker's desired state, and puts it back after any loss."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

import anyio

from .._support.backoff import Backoff
from .._support.latest import Latest
from .._support.telemetry import log, meter
from ..errors import AccessDenied, EtcdError, InvalidInput, LeaseNotFound, NoSpace, RollbookError, TooLarge
from ..etcd import Etcd, Link
from ..etcd.leases import Lease, LeaseRenewer
from ..format.records import Mark, is_cordoned, is_dynamo
from .crash_memory import CrashMemory
from .desired import Desired, is_headless, takes_traffic
from .mark_memory import MarkMemory
from .ownership import Ownership
from .worker_keys import WorkerKeys, keyspace
from .writing import Writer

_lease_losses = meter.create_counter("rollbook.lease.losses", "{lease}", "Leases lost by live workers")


class Report(NamedTuple):
    status: Literal["registered", "retrying", "closed"] = "retrying"
    error: RollbookError | None = None
    mark: Mark | None = None
    mark_revision: int = 0
    attempted: int = 0
    """The version of the desired state that the last attempt was for."""


class Refusal(NamedTuple):
    """A desired state that was too large for etcd, and the one that holds in its place."""

    error: TooLarge
    refused: Desired
    kept: Desired

    def undid(self, before: Desired, after: Desired) -> bool:
        """Whether the change from `before` to `after` was among what was taken back."""
        return any(
            getattr(before, part)
            is not getattr(after, part)
            is getattr(self.refused, part)
            is not getattr(self.kept, part)
            for part in ("card_record", "adapters", "lifecycle")
        )


class Reconciler:
    """The only writer of a worker's keys. It compares them with `desired` after each `want`, `notice` or lost lease.

    It writes only what differs, and retries until that is stored. Several wants may be stored together, and
    `report` says which version was tried last. What etcd will never take is taken back, and named in `refusal`.
    """

    def __init__(self, etcd: Etcd, renewer: LeaseRenewer, desired: Desired, ttl: int) -> None:
        self.desired = desired
        self.version = 1
        self.count_stands = False
        """The worker keeps `in_flight` current for as long as it stays cordoned, so each question is answered."""
        self.refusal: Refusal | None = None
        self.report = Latest(Report())
        self.worker_keys = WorkerKeys(keyspace(etcd), desired.name)
        self._writer = Writer(self.worker_keys)
        self._ownership = Ownership(self.worker_keys, desired.name)
        self._memory = MarkMemory(self.worker_keys, desired.name)
        self._etcd = etcd
        self._renewer = renewer
        self._ttl = ttl
        self._lease: Lease | None = None
        self._mute: asyncio.TimerHandle | None = None
        self._accepted: Desired | None = None  # The last that etcd took.
        self._noticed: set[int | None] = {None}
        self._pending = asyncio.Event()
        self._pending.set()
        self.crashes = CrashMemory(self.worker_keys, self._pending.set)

    def want(self, desired: Desired) -> int:
        self.desired = desired
        self.version += 1
        self._pending.set()
        return self.version

    def notice(self, revision: int | None) -> None:
        """The worker's keys changed at this revision, or may have at any."""
        self._noticed.add(revision)
        self._pending.set()

    async def run(self) -> None:
        """Reconcile until cancelled, or until a newer process takes the id."""
        try:
            await self._keep_reconciling()
        except RollbookError as error:
            self._close(error)
            raise

    async def _keep_reconciling(self) -> None:
        backoff = Backoff(longest=self._etcd.timing.longest_backoff)
        while True:
            await self._pending.wait()
            self._pending.clear()
            version = self.version
            try:
                link = await self._etcd.link(self._etcd.timing.reconnect_grace)
                async with self._renewer.pacer.writing():
                    await self._reconcile(link)
            except (EtcdError, InvalidInput) as error:
                self._publish(
                    Report("retrying", self._etcd.error or error, self._memory.mark, self._memory.revision, version)
                )
                self.notice(None)
                await (
                    anyio.sleep(self._etcd.timing.pause_when_denied)
                    if isinstance(error, AccessDenied)
                    else backoff.pause()
                )
            else:
                self._publish(Report("registered", None, self._memory.mark, self._memory.revision, version))
                backoff.reset()

    def _close(self, error: RollbookError | None) -> None:
        if self.report.value.status != "closed":
            self.report.set(self.report.value._replace(status="closed", error=error))

    async def sign_off(self) -> None:
        """Remove the worker. If etcd is away, the lease's expiry does."""
        self._close(None)
        if self._lease is None or self._etcd.home.forked:
            return
        lease = self._lease
        self._renewer.drop(lease)

        async def leave(link: Link) -> None:
            with suppress(EtcdError):
                await self._memory.leave(link, lease.id)
                await self.crashes.leave(link, lease.id)
            with suppress(EtcdError):  # The revoke removes the keys too, and works on a full etcd.
                await self.worker_keys.remove(link, lease.id)
            await link.revoke(lease.id)

        with anyio.move_on_after(self._etcd.timing.sign_off_timeout, shield=True), suppress(RollbookError):
            await self._etcd.attempt(leave)

    def _publish(self, report: Report) -> None:
        before = self.report.value
        if report.error and str(report.error) != str(before.error):
            log.warning("%s can't be stored, and will keep trying: %s", self.desired.name, report.error)
        elif before.error and not report.error:
            log.info("%s is registered", self.desired.name)
        if report != before:
            self.report.set(report)

    async def _reconcile(self, link: Link) -> None:
        noticed, self._noticed = self._noticed, set()
        outdated = None in noticed or not all(map(self.worker_keys.accounts_for, sorted(filter(None, noticed))))
        while True:
            if outdated:
                await self.worker_keys.read(link)
                await self._memory.catch_up(link)
                self.crashes.catch_up()
                await self._contest(link)
            if self._lease is None:
                self._lease = await self._renewer.grant(link, self._ttl, self._lose)
            self._answer_recount()
            lease, desired = self._lease, self.desired
            claim = self._ownership.claim(lease.id)
            notes = self._memory.notes(claim, self._ownership.seniority if desired.lifecycle.group else 0)
            records = self.crashes.shown(self._shown(desired)).records(keyspace(self._etcd), self._memory.mark, notes)
            try:
                if await self._writer.write(link, records, lease.id, for_dynamo=is_dynamo(desired.lifecycle.url)):
                    self._accepted = desired
                    self.count_stands &= is_cordoned(self._memory.mark)
                    self._ownership.stored(claim)
                    self._memory.acknowledged = self._memory.revision
                    await self.crashes.stored(link, desired)
                    return
            except LeaseNotFound:
                self._lose(lease)
            except TooLarge as error:
                self._take_back(desired, error)
            except NoSpace:
                await self._withdraw_by_deleting(link, lease)
                raise
            outdated = True

    def _answer_recount(self) -> None:
        mark = self._memory.mark
        if self.count_stands and mark and mark.recount != self.desired.lifecycle.counted_for:
            self.desired = self.desired.with_lifecycle(counted_for=mark.recount)

    def _shown(self, desired: Desired) -> Desired:
        return desired.with_lifecycle(counted_for=0) if self._mute and desired.lifecycle.counted_for else desired

    def _answer_no_drain_for_now(self) -> None:
        """If etcd has lost our lease it may have lost the frontends' too, and they get a lease's time to return."""

        def answer_again() -> None:
            self._mute = None
            self._pending.set()

        if self._mute:
            self._mute.cancel()
        self._mute = asyncio.get_running_loop().call_later(self._etcd.settings.lease_ttl, answer_again)

    async def _contest(self, link: Link) -> None:
        lease = self._lease.id if self._lease else 0
        if not lease:
            await self._ownership.place_in_rank(link, self.desired.lifecycle, lease)
        claimed = await self._ownership.defend_id(link, self.desired.lifecycle, lease)
        if claimed != self.desired.lifecycle.claimed:
            self.desired = self.desired.with_lifecycle(claimed=claimed)

    async def _withdraw_by_deleting(self, link: Link, lease: Lease) -> None:
        """A full etcd can't store the new state, but traffic must still stop."""
        keys, wanted = self.worker_keys, self.desired.lifecycle
        if not takes_traffic(wanted, self._memory.mark):
            await keys.delete_alone(link, keys.instance_key, lease.id)
        # A headless member has no instance. Its group stops once the member is missing.
        stored = keys.lifecycle
        if stored and is_headless(stored) and stored.state == "ready" != wanted.state:
            await keys.delete_alone(link, keys.lifecycle_key, lease.id)

    def _take_back(self, refused: Desired, error: TooLarge) -> None:
        """What etcd will never take must not block later changes. The card is the likely cause."""
        if self._accepted is None or refused == self._accepted:
            raise error
        log.warning("%s keeps what it had: %s", refused.name, error)
        kept = replace(self._accepted, lifecycle=self.desired.lifecycle)
        self.desired = self._accepted if kept == refused else kept
        self.refusal = Refusal(error, refused, self.desired)

    def _lose(self, lease: Lease) -> None:
        if lease is self._lease:
            log.warning("%s lost its lease, and is registering again", self.desired.name)
            _lease_losses.add(1)
            self._renewer.drop(lease)
            self._lease = None
            self._answer_no_drain_for_now()
            self.notice(None)
