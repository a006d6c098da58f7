"""An operator's change to a worker, ours or Dynamo's, as one guarded transaction, which others' changes may share."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._support.tasks import gather
from ..errors import LeaseNotFound, RollbookError, UnknownWorker
from ..etcd import Etcd, Link, ops
from ..etcd.ops import Span
from ..etcd.scan import read_together
from ..format.holds import UNMARKED
from ..format.placeholder import placeholder_for, twin_key
from ..format.records import Mark
from .mark_plan import Edit, MarkPlan, ParsedKeys, clear
from .worker_keys import WorkerKeys, keyspace

_TWIN_TTL = 2
# Each worker takes four reads, four guards, and about as many writes.
_WORKERS_IN_A_BATCH = ops.MAX_OPS // 4
_BATCHES_AT_ONCE = 4


class Edited(NamedTuple):
    changed: bool
    mark: Mark


async def tend_mark(etcd: Etcd, name: str) -> None:
    """Do what is due with no operator: lift expired holds, store a kept mark, and put back what a worker has undone."""
    with suppress(UnknownWorker):
        await edit_mark(etcd, name, lambda mark: mark)


async def edit_mark(
    etcd: Etcd, name: str, edit: Edit, *, by: str = "", dry_run: bool = False, only_if_gone: bool = False
) -> Edited:
    """A delete can't tell who made it. So an edit `by` someone that leaves the mark blank stores it so first."""
    return await _Change(etcd, name, edit, by, only_if_gone).make(dry_run)


async def edit_marks(
    etcd: Etcd, edits: Mapping[str, Edit], *, by: str = "", dry_run: bool = False
) -> dict[str, Edited | RollbookError]:
    """As `edit_mark` for each, in fewer transactions. One worker's failure spoils no other's."""
    changes = [_Change(etcd, name, edit, by) for name, edit in edits.items()]
    starts = iter(range(0, len(changes), _WORKERS_IN_A_BATCH))
    outcomes: dict[str, Edited | RollbookError] = {}

    async def make(batch: Sequence[_Change]) -> None:
        """Whatever stops a batch, it is halved, until the worker that is the cause stands alone."""
        try:
            if len(batch) == 1:
                outcomes[batch[0].name] = await batch[0].make(dry_run)
            else:
                outcomes.update(await _try_together(await etcd.link(0), batch, dry_run))
        except RollbookError as error:
            if len(batch) == 1:
                outcomes[batch[0].name] = error
        if batch[0].name not in outcomes:
            await gather(partial(make, half) for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]))

    async def work() -> None:
        for start in starts:
            await make(changes[start : start + _WORKERS_IN_A_BATCH])

    await gather([work] * _BATCHES_AT_ONCE)
    return outcomes


class _Change:
    """One worker's edit, through as many tries as it takes."""

    def __init__(self, etcd: Etcd, name: str, edit: Edit, by: str, only_if_gone: bool = False) -> None:
        self.name, self.held = name, (held := WorkerKeys(keyspace(etcd), name))
        self.keys = held.instance_key, held.lifecycle_key, held.mark_key, held.card_key
        self.may_be_made = False
        """By a write whose reply was lost."""
        self._etcd, self._edit, self._by, self._only_if_gone = etcd, edit, by, only_if_gone

    async def make(self, dry_run: bool) -> Edited:
        async def attempt(link: Link) -> Edited:
            while not (done := await _try_together(link, [self], dry_run)):
                pass
            return done[self.name]

        return await self._etcd.attempt(attempt)

    async def plan(self, link: Link, read: ParsedKeys) -> MarkPlan | None:
        """None if the worker is to be left alone."""
        if self._only_if_gone and read.owner:
            return None
        return MarkPlan(read, clear if await _has_left_for_good(link, read) else self._edit, self._by)


async def _try_together(link: Link, changes: Sequence[_Change], dry_run: bool) -> dict[str, Edited]:
    """All are made, or else none is, because a worker changed meanwhile."""
    _, pages = await read_together(link, [ops.page(Span(key)) for each in changes for key in each.keys])
    stored = {kv.key: kv for page in pages for kv in page.kvs}
    done: dict[str, Edited] = {}
    due: dict[_Change, MarkPlan] = {}
    for each in changes:
        each.held.stored = {key: stored[key] for key in each.keys if key in stored}
        read = ParsedKeys(each.name, each.held)
        if (plan := await each.plan(link, read)) is None:
            done[each.name] = Edited(False, read.mark or UNMARKED)
            continue
        done[each.name] = Edited(plan.changes or each.may_be_made, plan.mark)
        if plan.writes and not dry_run:
            due[each] = plan
    for each in due:
        each.may_be_made = done[each.name].changed
    with suppress(LeaseNotFound):
        if not due or await _commit(link, due):
            return done
    for each in due:
        each.may_be_made = False
    return {}


async def _has_left_for_good(link: Link, read: ParsedKeys) -> bool:
    """A Dynamo worker's id ends with its lease."""
    lease = int(read.mark.lease or "0", 16) if read.mark and not read.owner else 0
    return bool(lease) and not await link.is_alive(lease)


async def _commit(link: Link, plans: Mapping[_Change, MarkPlan]) -> bool:
    guards = [guard for each in plans for guard in each.held.unchanged(*each.keys)]
    writes = [write for plan in plans.values() for write in plan.writes]
    if twins := [twin_key(each.held.instance_key) for each, plan in plans.items() if plan.parks]:
        # On a lease, so that they are deleted even if this process ends here.
        lease = (await link.grant(_TWIN_TTL)).id
        reply = await link.txn([*writes, *(ops.put(key, placeholder_for(b""), lease) for key in twins)], guards)
        with suppress(LeaseNotFound):
            await link.revoke(lease)
    else:
        reply = await link.txn(writes, guards)
    if reply.succeeded and (blank := [Span(each.held.mark_key) for each, plan in plans.items() if plan.is_only_signed]):
        await link.txn(ops.either(ops.none_newer(key, reply.header.revision), [ops.delete(key)]) for key in blank)
    return reply.succeeded
