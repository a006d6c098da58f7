"""One table of resources, following a view for all the clients that share it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from functools import partial

import anyio
from anyio.lowlevel import checkpoint

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.prose import first_few
from rollbook.discovery._support.tasks import background
from rollbook.discovery._support.telemetry import log

from ...outputs.hosts import Hosts
from ...outputs.xds.endpoints import Audience
from ...outputs.xds.table import Table
from ...sources.listing import PER_TURN
from ..feed import Feed
from ..hub import Hub


class Gateway:
    """`table`, `revision` and `roll_call` always agree. Listeners hear of each change, roll call and heartbeat."""

    def __init__(self, hub: Hub, feed: Feed, audience: Audience) -> None:
        self._addresses: dict[str, list[str]] = {}
        self.table = Table(audience, self._addresses)
        self.revision = self.roll_call = 0
        self.has_published = Latest(False)
        self._hub, self._feed = hub, feed
        self._hosts: Hosts | None = None
        self._listeners: set[Callable[[Set[str]], None]] = set()

    @property
    def cannot_resolve(self) -> bool:
        return self._hosts is not None and self._hosts.cannot_resolve

    @contextmanager
    def listening(self, listener: Callable[[Set[str]], None]) -> Iterator[None]:
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def run(self) -> None:
        view, pulse, table = self._feed.view, self._feed.pulse, self.table
        pulses, departed = pulse.reader(), partial(self._hub.departed.names, view.scope, view.where.model)
        async with background() as tasks:
            self._hosts = hosts = Hosts(tasks, self._hub.timing, self._addresses, partial(pulse.set, None))
            while True:
                revision, called = view.upstream.applied_revision, view.upstream.roll_call.value
                await _in_turns(table.advance(view.current))
                hosts.forget(host for host in table.touched_hosts if host not in table.hosts)
                if new := [host for host in table.touched_hosts if host in table.hosts and host not in hosts]:
                    hosts.look_up(new)
                    # The worker that has come may stand in for one that leaves in the same change.
                    with anyio.move_on_after(self._hub.timing.settle if self.has_published.value else None):
                        await hosts.until_tried()
                table.touched_hosts.clear()
                readdressed, hosts.changed = hosts.changed, set()
                await _in_turns(table.readdress(readdressed))
                changed = table.publish(departed)
                self.revision, self.roll_call = revision, called
                self.has_published.set(True)
                for listener in self._listeners:
                    listener(changed)
                self._tell_who_is_left_out()
                await pulses.next()

    def _tell_who_is_left_out(self) -> None:
        by_reason = defaultdict[str, list[str]](list)
        while self.table.left_out:
            name, reason = self.table.left_out.popitem()
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            who = first_few(sorted(map(repr, names)), 1)
            log.warning("xDS for %s leaves out %s: %s", self.table.audience.kind, who, reason)


async def _in_turns(steps: Iterator[None]) -> None:
    for done, _ in enumerate(steps, 1):
        if not done % PER_TURN:
            await checkpoint()
