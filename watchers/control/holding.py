"""Placing holds within the budgets, however many operators act at once.

The marks are written in one transaction, and only if no mark or manifest of the namespace has been put since the
budgets were checked. A delete meanwhile can only add workers, which matters if they are ours. Each worker's
instance is taken away afterwards, since the marks alone are what rollbook's watchers, and the next operator, go by.

To allow a cordon it is enough to find as many other workers as the budget asks for. Only a refusal takes them all.
"""

import getpass
import re
import socket
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery._support.telemetry import tracer
from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.etcd import Etcd, Link, ops
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.failures import FutureRevision
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.etcd.scan import scan
from rollbook.discovery.format.holds import UNMARKED, intent, with_hold, without_expired
from rollbook.discovery.format.keys import Keyspace, parse_scope, split_name
from rollbook.discovery.format.mark_record import mark_record
from rollbook.discovery.format.records import Hold, is_cordoned, read_mark
from rollbook.discovery.registrar.mark_plan import Edit
from rollbook.discovery.registrar.marks import Edited, edit_marks
from rollbook.discovery.registrar.worker_keys import keyspace

from ..fleet.entries import as_worker, group_name_of, has_departed
from ..fleet.snapshot import Snapshot
from .budgets import Budgets, WouldEmpty
from .excerpt import Excerpt
from .target import ActionResult, Choice, Target, require

MAX_DURATION = 10 * 365 * 86400

Plan = Callable[[Snapshot, list[str]], dict[str, Edit]]
"""From a fresh list and the workers that the target chose in it, to the edit of each worker's mark."""


class Held(NamedTuple):
    results: list[ActionResult]
    listed: Snapshot
    """It has the workers and their groups, and may lack any other."""
    revision: int
    """Every mark was stored by this one."""
    revisions: dict[str, int]
    """Of each mark that was changed."""


def placing(target: Target, hold: str | None, reason: str, duration: float | None, by: str | None) -> Edit:
    require(str, "text", reason=reason)
    require(str | None, "text", by=by)
    require(int | float | None, "a number of seconds", duration=duration)
    if re.search("[\ud800-\udfff]", reason + (by or "")):
        raise InvalidInput("the reason, or who gives it, is not valid UTF-8")
    if duration is not None and not 0 < duration <= MAX_DURATION:
        raise InvalidInput("a hold's duration must be above 0, and at most ten years")
    name, now = target.hold_name(hold), round(time.time(), 3)
    placed = Hold(
        by=by or whoami(),
        since=now,
        reason=reason,
        until=now + duration if duration else 0,
        target="" if target.worker else str(target),
    )
    return lambda mark: with_hold(mark, name, placed)


def whoami() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()


async def hold_out(
    etcd: Etcd, target: Target, plan: Plan, *, force: bool, dry_run: bool, along: Collection[str] = ()
) -> Held:
    """`along` names the workers that the plan looks at, beyond the target's and their groups."""
    require(bool, "True or False", force=force, dry_run=dry_run)
    with tracer.start_as_current_span("rollbook.cordon", attributes={"dry_run": dry_run}) as span:
        writer = _MarkWriter(keyspace(etcd), target, plan, along, force)
        revision = await etcd.attempt(lambda link: writer.write(link, dry_run))
        span.set_attribute("workers", len(writer.edits))
        # A worker's own registrar withdraws it too, so only another's can need more than its mark.
        marked: dict[str, Edit] = {name: lambda mark: mark for name in writer.edits if name not in writer.refused}
        outcomes = await edit_marks(etcd, marked, dry_run=dry_run) | writer.refused
        for name in writer.changed:
            if isinstance(outcome := outcomes.get(name), Edited):
                outcomes[name] = outcome._replace(changed=True)
        return Held(target.results(outcomes, writer.choice.unsure), writer.listed, revision, writer.revisions)


class _MarkWriter:
    def __init__(self, keys: Keyspace, target: Target, plan: Plan, along: Collection[str], force: bool) -> None:
        self._keys, self._target, self._plan, self._along, self._force = keys, target, plan, along, force
        self.changed: set[str] = set()
        self.revisions: dict[str, int] = {}
        self._stored_some = False
        self._leaving: list[str] = []
        self._unanswered = b""
        self._relied_on: dict[str, str] = {}  # By unit, the worker whose cordon keeps it out already.
        self.listed: Snapshot
        self.choice: Choice
        self.edits: dict[str, Edit]
        self.refused: dict[str, InvalidInput]

    async def write(self, link: Link, dry_run: bool) -> int:
        if witness := self._unanswered:
            await link.txn([ops.either(ops.unchanged(witness, None), [], [ops.touch(witness)])])
        while True:
            writes = await self._prepare(link)
            revision = self.listed.revision
            # Older etcd checks no role inside a nested transaction, and we must not write past ours.
            for name in () if dry_run else {split_name(name)[0]: name for name in writes}.values():
                await link.check_writable(self._keys.key("marks", name))
            names = iter(writes)
            for batch in () if dry_run else ops.batches(writes.values(), ops.MAX_BATCH_BYTES):
                if not (revision := await self._commit(link, batch, revision)):
                    break
                self.revisions.update((next(names), revision) for _ in batch)
            else:
                return revision

    async def _commit(self, link: Link, batch: list[pb.Op], revision: int) -> int:
        """The revision that stored the batch, or 0 if it takes a new list."""
        namespaces = {split_name(name)[0] for name in self.edits}
        scope = tuple(namespaces) if len(namespaces) == 1 else ()
        spans = [Span(*self._keys.span(kind, scope)) for kind in ("marks", "manifests")]
        backoff, witness = Backoff(0.005, 0.2), self._witness()
        while True:
            self._unanswered = witness
            guards = [ops.none_newer(span, revision) for span in (*spans, Span(witness))]
            try:
                reply = await link.txn(ops.nested(batch), guards)
            except FutureRevision:
                self._unanswered = b""
                return 0
            self._unanswered = b""
            if reply.succeeded:
                self._stored_some = True
                return reply.header.revision
            await backoff.pause()
            records: list[pb.KeyValue] = []
            revision = await scan(link, spans, records.extend)
            if not self._stands_beside([kv for kv in records if kv.mod_revision > self.listed.revision]):
                return 0

    def _witness(self) -> bytes:
        """A key to touch when a write gets no answer, so that it can't arrive late and bring back a lifted hold."""
        name = min(self.edits, key=lambda name: has_departed(self.listed.get(name)))
        verdict = self.listed.get(name)
        return self._keys.key("mdc" if verdict and as_worker(verdict) else "lifecycle", name)

    def _stands_beside(self, newer: list[pb.KeyValue]) -> bool:
        """Whether what others wrote surely leaves the plan right. Listing a large fleet again could lose every race."""
        others, ours = [], {*self.edits, *self._relied_on.values()}
        for kv in newer:
            parsed = self._keys.parse(kv.key)
            if parsed is None or parsed[1] in ours:
                return False
            with suppress(InvalidInput):
                others += [parsed[1]] * read_mark(kv.value).cordoned
        if self._force or not others:
            return True
        try:
            Budgets(self.listed).check(self._leaving + others)
        except WouldEmpty:
            return False
        # One that cost nothing may have become routable, and the others may have counted on it.
        return all(name in self.listed.workers for name in self._leaving)

    async def _prepare(self, link: Link) -> dict[str, pb.Op]:
        excerpt = Excerpt(link, self._keys, parse_scope(self._target.namespace))
        await self._target.add_to(excerpt)
        await excerpt.add_workers(self._along)
        if not self._force:
            await excerpt.add_budgets()
        while True:
            try:
                return self._plan_writes(excerpt)
            except WouldEmpty as error:
                if not await excerpt.widen(self._leaving):
                    raise WouldEmpty(
                        f"{error}; some of the workers are cordoned already" * self._stored_some or error
                    ) from None

    def _plan_writes(self, excerpt: Excerpt) -> dict[str, pb.Op]:
        self.listed, stored = excerpt.snapshot, excerpt.stored
        self.choice = self._target.choose(self.listed)
        self.edits, self.refused = self._plan(self.listed, sorted(each.name for each in self.choice.chosen)), {}
        self._leaving = []
        writes = dict(self._writes(stored))
        self._relied_on = {} if self._force else dict(self._cordons_that_make_it_free())
        if not self._force:
            Budgets(self.listed).check(self._leaving)
        return {name: self._while_free(name, write, stored) for name, write in writes.items()}

    def _unit_of(self, name: str) -> str:
        return group_name_of(self.listed.get(name)) or name

    def _cordons_that_make_it_free(self) -> Iterator[tuple[str, str]]:
        """Holding a worker that is out already costs nothing, but only while a cordon of it, or of its group, lasts."""
        for unit in set(map(self._unit_of, self._leaving)):
            group = self.listed.groups.get(unit)
            verdicts = map(self.listed.get, group.members if group else [unit])
            if cordoned := next((each for each in verdicts if each and is_cordoned(each.mark)), None):
                yield unit, cordoned.name

    def _while_free(self, name: str, write: pb.Op, stored: dict[bytes, pb.KeyValue]) -> pb.Op:
        """Each write has its own guard against a delete, since `--max-txn-ops` allows a transaction only a few."""
        cordoned = self._relied_on.get(self._unit_of(name))
        if cordoned is None or (key := self._keys.key("marks", cordoned)) not in stored:
            return write
        return ops.either(ops.unchanged(key, None), [ops.veto(key)], [write])

    def _writes(self, stored: dict[bytes, pb.KeyValue]) -> Iterator[tuple[str, pb.Op]]:
        now = time.time()
        for name, edit in self.edits.items():
            key, verdict = self._keys.key("marks", name), self.listed.get(name)
            old, kv = (verdict and verdict.mark) or UNMARKED, stored.get(key)
            new = edit(without_expired(old, now))
            try:
                if self._keys.printable(key) in self.listed.excluded:
                    raise InvalidInput(f"the mark of {name} is invalid or from a newer rollbook; clear it first")
                new = replace(new, lease=f"{kv.lease:x}") if kv and kv.lease else new
                put = ops.put(key, mark_record(new, kv.value if kv else b""))
            except InvalidInput as error:
                self.refused[name] = error
                continue
            self._leaving += [name] * new.cordoned
            if intent(new) != intent(old):
                self.changed.add(name)
                # If it has been deleted since the list, what was lifted must not come back.
                yield (
                    name,
                    (
                        ops.either(ops.unchanged(key, kv), [put], [ops.put(key, mark_record(edit(UNMARKED), b""))])
                        if kv
                        else put
                    ),
                )
