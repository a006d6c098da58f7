"""The loop that compares a router's list with the fleet."""

import time
from collections.abc import Callable, Collection, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from rollbook.discovery._support.tasks import background, gather
from rollbook.discovery._support.timing import DEFAULT_TIMING, Timing
from rollbook.discovery.errors import AccessDenied, InvalidInput, RollbookError, Unreachable
from rollbook.discovery.format.frontends import EVERY_WORKER

from ...fleet.snapshot import Snapshot
from ...outputs.one_model import OneModel
from ...outputs.options import RenderOptions
from ...watching import Watch
from ..driven import Driven, driving
from ..notices import Notices
from .api import UNANSWERED, Addition, AlreadyListed, RouterApi, RouterWorker
from .foreign import ForeignWorkers
from .ledger import Ledger
from .wanted import Wanted, wanted_by

_FIRST_PAUSE = 0.02

RouterWorkers = dict[str, RouterWorker]


class Destination(NamedTuple):
    url: str
    owner: str
    """Marks the workers that this push adds."""
    ledger: Path
    key: str | None = None
    engine_key: str | None = None


async def push(
    fleet: Watch,
    to: Destination,
    say: Callable[[str], None],
    warn: Callable[[str], None],
    timing: Timing = DEFAULT_TIMING,
) -> None:
    """Until it is cancelled. A set-up that can't work raises, unless the router has come to depend on this process."""
    connector = aiohttp.TCPConnector(force_close=True)  # A kept connection may lead to a router that is shutting down.
    async with aiohttp.ClientSession(connector=connector) as session:
        api = RouterApi(session, to.url, to.key, to.engine_key, timing)
        options = RenderOptions(model=OneModel(fleet.where.model))
        async with driving(fleet, f"push to {to.url}", timing) as driven, background() as tasks:
            await _Pusher(driven, api, to, options, tasks, say, Notices(warn), timing).run()


class _Pusher:
    """Each pass goes by a fresh list, so it doesn't matter which side has restarted, or what else has changed it.

    It removes only what it added. A drain waits for as long as the router lists the worker, or may yet add it.
    """

    def __init__(
        self,
        driven: Driven,
        api: RouterApi,
        to: Destination,
        options: RenderOptions,
        tasks: TaskGroup,
        say: Callable[[str], None],
        notices: Notices,
        timing: Timing,
    ) -> None:
        self._driven, self._api, self._owner, self._options = driven, api, to.owner, options
        self._tasks, self._say, self._notices, self._timing = tasks, say, notices, timing
        self._ledger = Ledger(to.ledger)
        self._wanted: tuple[Snapshot, Wanted] | None = None
        self._names: dict[str, set[str]] = {}  # Of the workers at each URL that the router has, as they were last seen.
        self._foreign = ForeignWorkers(api, notices)
        self._adding: dict[str, float] = {}  # Since when, by URL.
        self._refusals: dict[str, str] = {}
        self._not_before: dict[tuple[str, str], float] = {}  # By method and URL.
        self._ours: set[str] = set()
        self._kind, self._is_relied_on, self._pause = "", False, _FIRST_PAUSE

    async def run(self) -> None:
        while True:
            try:
                await self._reconcile(*self._driven.look())
                self._notices.tell("router")
            except (InvalidInput, AccessDenied, Unreachable) as error:
                if not (self._is_relied_on or isinstance(error, Unreachable)):
                    raise
                self._notices.tell("router", str(error))
            await self._driven.wait(self._pause)
            self._pause = min(2 * self._pause, self._timing.reload_pause)

    async def _reconcile(self, snapshot: Snapshot, roll_call: int) -> None:
        if not (self._wanted and self._wanted[0] is snapshot):
            self._wanted = snapshot, await to_thread.run_sync(wanted_by, snapshot, replace(self._options, left_out={}))
        wanted = self._wanted[1]
        adding = set(self._adding)  # Before the list, in which one of these may just be missing.
        listing = await self._api.workers()
        held = listing.keys() | adding
        self._note(listing)
        self._names = {url: wanted.names.get(url) or self._names.get(url, set()) for url in held}
        unwanted = held - wanted.workers.keys()
        self._tell(wanted, unwanted - self._ours - adding)
        if self._driven.is_trusted:
            nameless = [EVERY_WORKER for url in unwanted & (self._ours | adding) if not self._names[url]]
            using = [name for url in unwanted for name in self._names[url]]
            self._driven.confirm(roll_call, using + nameless, after=self._timing.settle)
            await gather(
                partial(self._remove, url, listing[url]) for url in self._due("DELETE", self._spare(wanted, listing))
            )
        self._ledger.set(self._ledger.urls & held)
        if self._driven.is_trusted or not listing:
            await self._add_missing(wanted, listing, held)

    def _note(self, listing: RouterWorkers) -> None:
        if self._api.kind != self._kind:
            self._kind = self._api.kind
            self._say(f"{self._api.url} is the {self._kind} router")
        if self._api.keeps_details:
            ours = {url for url, listed in listing.items() if listed.owner == self._owner}
        else:
            ours = listing.keys() & self._ledger.urls
        for sign, urls in (("+", ours - self._ours), ("-", self._ours - ours)):
            for url in sorted(urls):
                self._say(f"{sign} {url}")
        self._ours = ours
        self._is_relied_on |= bool(ours)

    def _tell(self, wanted: Wanted, foreign: Set[str]) -> None:
        self._refusals = {
            url: text for url, text in self._refusals.items() if url in wanted.workers and url not in self._ours
        }
        long_ago = time.monotonic() - self._timing.call_timeout
        slow = {url: UNANSWERED for url, since in self._adding.items() if since < long_ago}
        self._notices.left_out(wanted.left_out)
        self._notices.tell(
            "workers",
            *wanted.caveats,
            *(f"the router has not taken {url}: {text}" for url, text in (slow | self._refusals).items()),
            *(
                f"the router has {url} from elsewhere, so it stays there, and its drain waits until it is removed"
                for url in foreign
                if url in wanted.names
            ),
        )

    def _spare(self, wanted: Wanted, listing: RouterWorkers) -> list[str]:
        """Ours that should go. A role's last healthy ones stay until a successor is healthy, or requests would fail."""
        unserved = {each.worker_type for each in wanted.workers.values()}
        unserved -= {
            each.worker_type for url, each in wanted.workers.items() if url in listing and listing[url].is_healthy
        }
        spare, kept = list[str](), list[str]()
        for url in self._ours:
            listed, due = listing[url], wanted.workers.get(url)
            if due is None:
                (kept if listed.is_healthy and listed.worker_type in unserved else spare).append(url)
            elif listed.worker_type != due.worker_type or listed.bootstrap_port not in (None, due.bootstrap_port):
                spare.append(url)
        self._notices.tell("kept", *(f"{url} stays until the router has a healthy worker in its place" for url in kept))
        return spare

    def _due(self, method: str, urls: Collection[str]) -> list[str]:
        """Those that were not tried a moment ago."""
        now = time.monotonic()
        self._not_before = {key: when for key, when in self._not_before.items() if when > now}
        return [url for url in urls if (method, url) not in self._not_before]

    async def _remove(self, url: str, listed: RouterWorker) -> None:
        self._not_before["DELETE", url], self._pause = time.monotonic() + self._timing.reload_pause, _FIRST_PAUSE
        if self._api.can_remove(url, listed):
            await self._api.remove(url, listed)
        elif url not in self._adding:  # For its id.
            self._start_adding(Addition(url, listed.model_id, listed.worker_type, listed.bootstrap_port))

    async def _add_missing(self, wanted: Wanted, listing: RouterWorkers, held: Set[str]) -> None:
        await self._foreign.check(wanted, {url: listing[url] for url in listing.keys() - self._ours})
        missing = self._due("POST", wanted.workers.keys() - held)
        if missing and not self._api.keeps_details:
            roles = {each.worker_type for each in wanted.workers.values()}
            if roles.union(listed.worker_type for listed in listing.values()) != {"regular"}:
                raise InvalidInput("a vLLM router takes prefill and decode workers only if it runs with --enable-igw")
            self._ledger.set(self._ledger.urls.union(missing))
        for url in missing:
            self._start_adding(wanted.workers[url])

    def _start_adding(self, worker: Addition) -> None:
        self._adding[worker.url] = time.monotonic()
        self._tasks.start_soon(self._add, worker)

    async def _add(self, worker: Addition) -> None:
        try:
            await self._api.add(worker, self._owner)
        except AlreadyListed:
            self._ledger.set(self._ledger.urls - {worker.url})
        except RollbookError as error:
            self._refusals[worker.url] = str(error)
            await anyio.sleep(self._timing.settle)  # It may have landed just as we hung up.
            self._not_before["POST", worker.url] = time.monotonic() + self._timing.reload_pause
        del self._adding[worker.url]
        self._pause = _FIRST_PAUSE
        self._driven.changes.set(None)
