"""Whom an operator's action is for."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import NamedTuple

from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import InvalidInput, RollbookError, UnknownWorker
from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.holds import SCOPE_HOLD, WORKER_HOLD, holds_of
from rollbook.discovery.format.keys import format_scope, parse_scope, scopes_of
from rollbook.discovery.format.records import Mark
from rollbook.discovery.registrar.desired import is_headless
from rollbook.discovery.registrar.marks import Edited

from ..fleet.entries import Verdict, as_worker
from ..fleet.lookup import find_all, scope_of
from ..fleet.selector import Selector
from ..fleet.snapshot import Snapshot
from .excerpt import Excerpt, read_excerpt

_AT_ONCE = 16
_UNSURE = "it has no card yet, so it may or may not match; it was left alone"


class ActionResult(NamedTuple):
    """What an action did to one worker."""

    worker: str
    changed: bool
    error: str = ""
    note: str = ""
    """What else the caller should know, such as the holds that were kept."""
    unsure: bool = False
    """It may or may not match the selector, and was left alone."""


class Choice(NamedTuple):
    chosen: list[Verdict]
    unsure: list[str]


@dataclass(frozen=True)
class Target:
    """Whom an action is for: one worker, or else a scope, a selector or both.

    A value that could stand for more workers than the caller meant is refused, not read as "not given".
    """

    worker: str | None
    scope: str | None
    where: Selector

    def __post_init__(self) -> None:
        require(str | None, "text", worker=self.worker, scope=self.scope)
        require(Selector, "a Selector", where=self.where)
        if "" in (self.worker, self.scope):
            raise InvalidInput(f"the {'worker' if self.worker == '' else 'scope'} is empty; give one, or leave it out")
        if self.where.prefer:
            raise InvalidInput("a preference leaves no worker out; choose workers by taint or avoid")
        if bool(self.worker) == bool(self.scope or self.where.narrows):
            raise InvalidInput("name one worker, or else give a scope or a selector")

    @property
    def namespace(self) -> str:
        """What to list, since a model's other workers may be on other endpoints. Empty for everything."""
        return format_scope(parse_scope(scope_of(self.worker) if self.worker else self.scope)[:1])

    def __str__(self) -> str:
        return self.worker or " ".join(filter(None, (self.scope, str(self.where) if self.where.narrows else "")))

    def results(
        self,
        outcomes: Mapping[str, Edited | RollbookError],
        unsure: Iterable[str],
        note: Callable[[Mark], str] = lambda _: "",
    ) -> list[ActionResult]:
        """If the target names one worker, a failure is raised."""
        results = [ActionResult(name, False, note=_UNSURE, unsure=True) for name in unsure]
        for name, outcome in outcomes.items():
            if isinstance(outcome, Edited):
                results.append(ActionResult(name, outcome.changed, note=note(outcome.mark)))
            elif self.worker:
                raise outcome
            else:
                results.append(ActionResult(name, False, str(outcome)))
        return sorted(results)

    def hold_name(self, given: str | None) -> str:
        require(str | None, "text", hold=given)
        if given is not None and not re.fullmatch(r"[\w.:@-]{1,100}", given):
            raise InvalidInput(f"the hold {given[:100]!r} must be 1 to 100 letters, digits and . : @ - _")
        return given or (WORKER_HOLD if self.worker else SCOPE_HOLD)

    async def add_to(self, excerpt: Excerpt) -> None:
        """All that `choose` looks at. The excerpt must be of `namespace`."""
        await (excerpt.add_named(self.worker) if self.worker else excerpt.list_whole(parse_scope(self.scope)))

    def choose(self, snapshot: Snapshot, with_departed: bool = False) -> Choice:
        """`with_departed` is for lifting. It adds the marks that workers left, and this target's own holds."""
        if self.worker:
            found = find_all(snapshot, self.worker)
            if found[0].name.count("/") > 1:
                raise InvalidInput(f"{found[0].name} is a bad record, not a worker")
            return Choice(found, [])
        scope, choice, described = parse_scope(self.scope), Choice([], []), str(self)
        for verdict in snapshot.verdicts():
            is_worker = as_worker(verdict) or verdict.lifecycle or (verdict.mark and (with_departed or verdict.url))
            if is_worker and scope in scopes_of(verdict.name):
                matches = self.where.judge(verdict)
                if matches or (
                    with_departed and any(each.target == described for each in holds_of(verdict.mark).values())
                ):
                    choice.chosen.append(verdict)
                elif matches is None and verdict.lifecycle and not (with_departed or is_headless(verdict.lifecycle)):
                    choice.unsure.append(verdict.name)
        if not (choice.chosen or choice.unsure):
            matching = f" that matches {self.where}" if self.where.narrows else ""
            raise UnknownWorker(f"{self.scope or 'the fleet'} has no worker{matching}")
        return choice


async def list_scope(etcd: Etcd, scope: str) -> Snapshot:
    return await read_excerpt(etcd, scope, lambda excerpt: excerpt.list_whole(parse_scope(scope)))


async def find_workers(etcd: Etcd, text: str) -> list[Verdict]:
    """As `find_all`, in etcd."""
    return find_all(await read_excerpt(etcd, scope_of(text), lambda excerpt: excerpt.add_named(text)), text)


async def for_each(names: Iterable[str], act: Callable[[str], Awaitable[ActionResult]]) -> list[ActionResult]:
    """One worker's failure spoils no other's."""
    results: list[ActionResult] = []
    waiting = iter(names)

    async def work() -> None:
        for name in waiting:
            try:
                results.append(await act(name))
            except RollbookError as error:
                results.append(ActionResult(name, False, str(error)))

    await gather([work] * _AT_ONCE)
    return sorted(results)


def require(kind: type | UnionType, described: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {described}, not {type(value).__name__}")
