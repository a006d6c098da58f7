"""`rollbook.v1.Discovery`: the calls that read."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice

import anyio
import msgspec

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.frontends import MAX_NAME, Frontend
from rollbook.discovery.format.keys import format_scope

from ..fleet.entries import group_of
from ..fleet.lookup import bad_records, find
from ..fleet.model_reports import ModelReport
from ..fleet.snapshot import Snapshot
from ..monitoring.history import History
from ..sources.publisher import Publisher
from ..wire import discovery_pb2 as pb
from ..wire.messages import exclusion_message, group_message, read_report, read_selector, status_message
from ..wire.updates import MAX_ENTRY_BYTES, PART_BYTES, entry_update
from .context import Context, host_of
from .hub import Hub


class ReadCalls:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    async def get_snapshot(self, request: pb.FleetRequest, context: Context) -> None:
        async with self._hub.feed(request.scope, read_selector(request.selector)) as feed:
            for part in feed.encoder.snapshot():
                await context.write(part)

    async def watch(self, request: pb.WatchRequest, context: Context) -> None:
        """A subscriber holds only the snapshot that it was last sent, however far behind it is."""
        async with self._hub.feed(request.scope, read_selector(request.selector)) as feed:
            view, encoder, pulses = feed.view, feed.encoder, feed.pulse.reader()
            while not await self._has_nothing_older(request.min_revision):
                await context.write(encoder.heartbeat())
                await pulses.next()
            calls, loop = view.upstream.roll_call, asyncio.get_running_loop()
            sent, called = view.current, calls.value
            with feed.subscribed(), self._subscribed(context, view, called) as applied:
                for part in encoder.snapshot():
                    await context.write(part)
                while True:
                    await pulses.next()
                    older, sent, answered, called = sent, view.current, called, calls.value
                    if sent is not older:
                        for part in encoder.delta(older):
                            await context.write(part)
                        if pause := feed.pause_after(part):
                            await anyio.sleep(pause)
                    elif request.heartbeats:
                        await context.write(encoder.heartbeat())
                    if called != answered:
                        loop.call_later(self._hub.timing.settle, applied, called)

    async def announce(self, _: object, context: Context) -> None:
        clients, last = self._hub.clients, None
        await self._hub.synced.until(bool)
        with clients.reporting(context.peer()):
            try:
                while isinstance(report := await context.read(), pb.Report):
                    me = read_report(report, host_of(context))
                    if last and last.id != me.id:
                        raise InvalidInput("all reports of one call must have the same id")
                    if report.closed:
                        return clients.remove(me.id)
                    is_first, last = last is None, me
                    clients.put(me)
                    if is_first:
                        await clients.flush()
                        await context.write(pb.Announced().SerializeToString())
            finally:
                if last:
                    clients.lose(last)

    def _subscribed(
        self, context: Context, view: Publisher, called: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        clients, scope = self._hub.clients, format_scope(view.scope)
        agent = dict(context.invocation_metadata()).get("user-agent", "").partition(" ")[0][:MAX_NAME]
        me = Frontend(
            id=clients.new_id(), kind="subscriber", host=host_of(context), name=agent, scope=scope, applied=called
        )
        return clients.subscribing(context.peer(), me)

    async def _has_nothing_older(self, revision: int) -> bool:
        mirror = self._hub.mirror
        await mirror.prove_current(revision)
        return mirror.view.current.status == "live" or mirror.applied_revision > revision

    async def explain(self, request: pb.ExplainRequest, _: Context) -> bytes:
        snapshot = self._hub.mirror.view.current
        verdict = find(snapshot, request.worker)
        encoded, group = entry_update(verdict), group_of(snapshot.groups, verdict)
        explanation = pb.Explanation(
            revision=snapshot.revision,
            status=status_message(snapshot.status),
            worker=next(iter(encoded.workers), None),
            exclusion=next(iter(encoded.excluded), None),
            group=group_message(group) if group else None,
            bad_records=map(exclusion_message, islice(bad_records(snapshot, verdict.name), 100)),
        )
        if explanation.ByteSize() > MAX_ENTRY_BYTES + PART_BYTES:
            explanation.ClearField("bad_records")
            explanation.group.ClearField("members")
        return explanation.SerializeToString()

    async def list_models(self, request: pb.FleetRequest, context: Context) -> None:
        async with self._hub.feed(request.scope, read_selector(request.selector)) as feed:
            history = self._hub.history
            snapshot, parts = await feed.encoder.render(_models_in_parts, history, history.edition)
        for part in parts:
            reply = pb.Models(revision=snapshot.revision, status=status_message(snapshot.status), models=part)
            await context.write(reply.SerializeToString())


def _models_in_parts(snapshot: Snapshot, history: History, _: object) -> list[list[pb.Model]]:
    return list(_in_parts(history.models(snapshot)))


def _in_parts(found: list[ModelReport]) -> Iterator[list[pb.Model]]:
    part: list[pb.Model] = []
    size = 0
    for model in found:
        if size > PART_BYTES:
            yield part
            part, size = [], 0
        part.append(pb.Model(**msgspec.to_builtins(model)))
        size += part[-1].ByteSize()
    yield part
