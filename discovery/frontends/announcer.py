"""Keeping a frontend's record in etcd."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress

import anyio

from .._support.latest import Condition, Latest
from .._support.tasks import ShieldedTask, background
from .._support.telemetry import log
from ..errors import EtcdError, LeaseNotFound, RollbookError
from ..etcd import Etcd, Link, ops
from ..etcd import etcd_pb2 as pb
from ..etcd.failures import Forbidden
from ..etcd.leases import Lease, LeaseRenewer
from ..etcd.ops import Span
from ..etcd.watching import follow
from ..format.frontends import SIGNED_OFF, FrontendRecord
from ..format.keys import parse_scope
from ..format.records import own_record
from ..registrar.worker_keys import keyspace

# Changes that come within this time of a write share the next one.
_PAUSE = 0.02
# A drain waits for the last of a server's clients, and servers are few.
_SERVERS_PAUSE = 0.005


class Announcer:
    """Stores `describe()` under a lease, whenever `news` is set and the answer differs from what is stored.

    It puts back what etcd loses. It raises nothing: a frontend that can't be announced goes on routing.
    """

    def __init__(
        self, etcd: Etcd, renewer: LeaseRenewer, describe: Callable[[], FrontendRecord], news: Latest[None]
    ) -> None:
        self._etcd, self._renewer, self._describe, self._news = etcd, renewer, describe, news
        me = describe().frontends[0]
        self._key = keyspace(etcd).frontend_key(parse_scope(me.scope), me.id)
        self._lease: Lease | None = None
        self._stored: FrontendRecord | None = None
        self._asked = self._answered = 0
        self._trouble = ""
        self._was_forbidden = False
        self._progress = Condition()

    async def flush(self) -> bool:
        """Wait until what is so now has been stored. False if it can't be at the moment."""
        asked = self._asked = self._asked + 1
        self._news.set(None)
        with anyio.move_on_after(self._etcd.timing.call_timeout):
            await self._progress.until(lambda: self._answered >= asked or self._trouble)
        return self._answered >= asked

    async def run(self) -> None:
        await self._etcd.sustain(self._keep_stored, lambda error: self._fail(str(error)))

    async def sign_off(self) -> None:
        """One that speaks for others, or for a router that it leaves silent, just vanishes: they may go on routing."""

        async def leave(link: Link) -> None:
            me, *others = self._describe().frontends
            if not (others or me.silent):
                with suppress(EtcdError):
                    await link.txn([ops.overwrite(self._key, own_record(SIGNED_OFF))])
            await link.revoke(lease.id)

        if self._lease and not self._etcd.home.forked:
            self._renewer.drop(lease := self._lease)
            with anyio.move_on_after(self._etcd.timing.sign_off_timeout, shield=True), suppress(RollbookError):
                await self._etcd.attempt(leave, 0)

    def _fail(self, trouble: str) -> None:
        self._trouble = trouble
        self._progress.notify()

    async def _keep_stored(self, link: Link) -> None:
        await self._until_permitted(link)
        self._stored, self._trouble, news = None, "", self._news.reader()
        async with background() as tasks:
            tasks.start_soon(follow, link, Span(self._key), lambda _: None, self._notice)
            while True:
                asked, started = self._asked, time.process_time()
                record = self._describe()
                least = _SERVERS_PAUSE if len(record.frontends) > 1 else _PAUSE
                pause = max(least, 10 * (time.process_time() - started))  # A large relay's takes a while to make.
                if is_new := record != self._stored:
                    await self._write(link, record)
                self._answered = asked
                self._progress.notify()
                await anyio.sleep(pause if is_new or pause > least else 0)
                await news.next()

    async def _until_permitted(self, link: Link) -> None:
        while True:
            try:
                await link.revision(self._key)
                return await link.check_writable(self._key)
            except Forbidden:
                if not self._was_forbidden:
                    log.warning(
                        "this etcd role may not write v1/frontends/, so no drain can wait for this process;"
                        " `rollbook doctor` gives the grant"
                    )
                self._was_forbidden = True
                self._fail("forbidden")
                await anyio.sleep(self._etcd.timing.pause_when_denied)

    async def _write(self, link: Link, record: FrontendRecord) -> None:
        while True:
            if self._lease is None:
                self._lease = await self._renewer.grant(link, self._etcd.settings.lease_ttl, self._lose)
            lease, self._stored = self._lease, record
            try:
                await link.txn([ops.put(self._key, own_record(record), lease.id)])
                return
            except LeaseNotFound:
                self._lose(lease)

    def _notice(self, events: Sequence[pb.Event]) -> None:
        if events[-1].deleted:
            self._stored = None
            self._news.set(None)

    def _lose(self, lease: Lease) -> None:
        if lease is self._lease:
            self._renewer.drop(lease)
            self._lease = self._stored = None
            self._news.set(None)


@asynccontextmanager
async def announced(etcd: Etcd, describe: Callable[[], FrontendRecord], news: Latest[None]) -> AsyncIterator[Announcer]:
    async with etcd.services.share(LeaseRenewer, etcd) as renewer:
        announcer = Announcer(etcd, renewer, describe, news)
        try:
            async with background() as tasks:
                with closing(ShieldedTask(tasks, announcer.run)):
                    yield announcer
        finally:
            await announcer.sign_off()
