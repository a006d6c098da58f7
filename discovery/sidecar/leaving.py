"""The drain of an engine that its sidecar is about to stop, restart or leave."""

from collections.abc import Sequence

import anyio

from .._support.latest import Latest
from .._support.tasks import background
from .._support.telemetry import log
from ..errors import EtcdError
from ..etcd import Etcd
from ..etcd.ops import Span
from ..format.membership import group_name
from ..frontends.drain_rule import Leaving, Reading, Sending, judge_drain
from ..frontends.roll import Roll
from ..registrar.registration import Registration
from ..registrar.worker_keys import keyspace
from .config import WorkerSpec
from .listing import SETTLE
from .listings import Listings
from .monitor import Monitor

_BETWEEN_COUNTS = 0.1
_UNCOUNTED = "requests that can't be counted"


async def drain_own(etcd: Etcd, spec: WorkerSpec, listings: Listings, monitor: Monitor, label: str) -> None:
    """With no evidence at all, an engine that is about to be stopped gets the whole time."""
    if spec.headless and monitor.restart_wanted.value:
        return  # The rollout has proved its group idle, and its mates are restarting now.
    told: tuple[str, ...] = ()
    news, earliest = Latest(None), anyio.current_time() + SETTLE
    with anyio.move_on_after(spec.finishing_time):
        await listings.published()
        leaving = await _withdrawals(etcd, listings.registrations)
        changes, roll = (
            news.reader(),
            Roll(etcd, max((each.revision for each in leaving), default=0), lambda: news.set(None)),
        )
        async with background() as tasks:
            if leaving:
                tasks.start_soon(roll.run)
            while True:
                sendings = [roll.who_may_send(each) for each in leaving]
                sending = next((each for each in sendings if each.awaited), next(iter(sendings), Sending()))
                reading = Reading()
                if not sending.awaited:
                    await anyio.sleep_until(earliest)
                    count = await monitor.count()
                    runs_on = not count.countable and not spec.command and spec.drain_timeout is None
                    reading = Reading(count.requests, True, "its requests can't be counted, and it runs on" * runs_on)
                now = judge_drain(label, sending, [reading])
                if now.phase != "busy":
                    if sending.unknown:
                        log.warning("%s may still get requests: %s", label, now.note)
                    return
                if now.waiting_for != told and anyio.current_time() > earliest:
                    told = now.waiting_for
                    what = ", ".join(told) if sending.awaited else "its requests" if now.in_flight else _UNCOUNTED
                    log.info("%s gets up to %g s for %s; a second signal ends that", label, spec.finishing_time, what)
                with anyio.move_on_after(SETTLE if sending.awaited else _BETWEEN_COUNTS):
                    await changes.next()
    log.warning("the drain of %s ran out of time, and requests may still be in flight", label)


async def _withdrawals(etcd: Etcd, workers: Sequence[Registration]) -> list[Leaving]:
    """Those that etcd has stored. No frontend can report on the others."""
    found = []
    for me in workers:
        if me.status == "registered" and me.lifecycle.state == "draining":
            try:
                link = await etcd.link(0)
                stored = await link.range(Span(keyspace(etcd).key("lifecycle", me.name)), keys_only=True)
            except EtcdError:
                continue
            group = group_name(me.name, me.lifecycle.group) if me.lifecycle.group else ""
            found += [Leaving(me.name, kv.mod_revision, group) for kv in stored.kvs]
    return found
