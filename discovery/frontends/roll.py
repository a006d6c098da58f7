"""The frontends that etcd lists, followed for the length of a drain."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import anyio
from msgspec.structs import replace

from .._support.tasks import background
from ..errors import EtcdError, InvalidInput
from ..etcd import Etcd, Link
from ..etcd import etcd_pb2 as pb
from ..etcd.failures import Forbidden
from ..etcd.ops import Span
from ..etcd.scan import scan
from ..etcd.watching import follow
from ..format.frontends import Frontend, FrontendRecord, read_frontend_record
from ..format.keys import Keyspace
from ..format.records import FORMAT
from ..registrar.worker_keys import keyspace
from .drain_rule import Leaving, Sending, who_may_send

_BLIND = "this etcd role may not read v1/frontends/, so no frontend can confirm; `rollbook doctor` gives the grant"
_WIPED = "etcd lost its data meanwhile"


class Roll:
    """Who is announced, and who has vanished since it began. Start it after the write at `revision`.

    `changed` is called after each change. A role that may not read the records waits out a fixed time instead.
    With no frontend listed it waits a moment too, since an empty list doesn't show that nothing routes. Where etcd
    has roles, it waits that whole fixed time, since the frontends' role may keep them off the list.
    """

    def __init__(self, etcd: Etcd, revision: int, changed: Callable[[], None]) -> None:
        self.is_wiped = self._has_settled = False
        self._etcd, self._revision, self._changed = etcd, revision, changed
        self._keys = keyspace(etcd)
        self._present: dict[bytes, Sequence[Frontend]] = {}
        self._vanished: dict[str, Frontend] = {}
        self._instead: Sending | None = Sending(("the list of frontends",))
        self._used: set[str] | None = None  # None after each change, which outdates the answers too.
        self._answers: dict[tuple[str, int], Sending] = {}

    def who_may_send(self, leaving: Leaving) -> Sending:
        if self.is_wiped:
            return Sending(unknown=(_WIPED,))
        if not (self._instead or self._has_settled or self._present):
            return Sending(("routers that have not announced themselves",))
        if self._instead:
            return self._instead
        if self._used is None:
            self._used = {name for each in (*self._listed(), *self._vanished.values()) for name in each.using}
            self._answers.clear()
        # The workers of one endpoint that left together, and that no frontend uses, have the same answer.
        is_used = leaving.worker in self._used or leaving.group in self._used
        case = leaving.worker if is_used else leaving.worker.rpartition("/")[0], leaving.revision
        if case not in self._answers:
            self._answers[case] = who_may_send(leaving, self._listed(), self._vanished.values())
        return self._answers[case]

    def _listed(self) -> Iterator[Frontend]:
        return itertools.chain.from_iterable(self._present.values())

    async def run(self) -> None:
        timing, has_role = self._etcd.timing, True
        with suppress(InvalidInput):  # A secret's file is being replaced.
            credentials = self._etcd.settings.credentials()
            has_role = bool(credentials.username or credentials.cert)
        async with background() as tasks:
            tasks.start_soon(self._etcd.sustain, self._follow, self._interrupt)
            await anyio.sleep(timing.blind_wait if has_role else timing.settle)
            self._has_settled = True
            self._changed()
            await anyio.sleep_forever()

    def _interrupt(self, error: EtcdError) -> None:
        self._say(Sending((f"etcd ({error})",)))

    def _say(self, instead: Sending | None) -> None:
        self._instead, self._used = instead, None
        self._changed()

    async def _follow(self, link: Link) -> None:
        span = Span(*self._keys.span("frontends", ()))
        backlog: list[pb.Event] = []

        def deliver(events: Sequence[pb.Event]) -> None:
            backlog.extend(events)
            if self._instead is None:
                self._apply(backlog)
                self._say(None)

        async def begin() -> None:
            await self._list(link, span)
            self._apply(backlog)
            self._say(None)

        try:
            await link.revision(span.start)
        except Forbidden:
            await self._wait_blindly()
        async with background() as tasks:
            await follow(link, span, lambda _: tasks.start_soon(begin), deliver)

    async def _wait_blindly(self) -> None:
        seconds = self._etcd.timing.blind_wait
        self._say(Sending((f"{seconds:g} s to pass, in place of the frontends' reports",)))
        await anyio.sleep(seconds)
        self._say(Sending(unknown=(_BLIND,)))
        await anyio.sleep_forever()

    async def _list(self, link: Link, span: Span) -> None:
        listed: list[pb.KeyValue] = []
        revision = await scan(link, [span], listed.extend)
        self.is_wiped |= revision < self._revision
        self._revision = revision
        for key in self._present.keys() - {kv.key for kv in listed}:
            self._lose(self._present.pop(key))
        for kv in listed:
            self._put(kv)

    def _apply(self, events: list[pb.Event]) -> None:
        listed = self._revision
        for event in events:
            if event.kv.mod_revision > listed:
                self._revision = event.kv.mod_revision
                if event.deleted:
                    self._lose(self._present.pop(event.kv.key, ()))
                else:
                    self._put(event.kv)
        events.clear()

    def _put(self, kv: pb.KeyValue) -> None:
        before, self._present[kv.key] = self._present.get(kv.key, ()), read_stored(self._keys, kv).frontends
        listed = {each.id for each in self._present[kv.key]}
        for id in listed:
            self._vanished.pop(id, None)
        self._lose([each for each in before if each.silent and each.id not in listed])

    def _lose(self, frontends: Sequence[Frontend]) -> None:
        if frontends:
            elsewhere = {each.id for each in self._listed() if not each.silent}
            self._vanished.update((each.id, each) for each in frontends if each.id not in elsewhere)


def read_stored(keys: Keyspace, kv: pb.KeyValue) -> FrontendRecord:
    """A record that can't be read stands for a frontend that has applied nothing."""
    try:
        record = read_frontend_record(kv.value)
    except InvalidInput:
        name = keys.printable(kv.key)
        return FrontendRecord(format=FORMAT, frontends=(Frontend(id=name, kind="unreadable", name=name),))
    # Only a revision from before a wipe can be as new as the record that names it.
    honest = (each if each.applied < kv.mod_revision else replace(each, applied=0) for each in record.frontends)
    return replace(record, frontends=tuple(honest))
