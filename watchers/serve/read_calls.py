"""`rollbook.v1.Discovery`: the calls that read."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import anyio
import msgspec
from anyio import to_thread

from ..fleet.entries import group_of
from ..fleet.lookup import bad_records, find
from ..routing import Model, models
from ..wire import discovery_pb2 as pb
from ..wire.messages import exclusion_message, group_message, read_selector, status_message
from ..wire.updates import MAX_ENTRY_BYTES, PART_BYTES, entry_update
from .hub import Hub

Context = Any  # grpc.aio's servicer context. Writing bytes to it sends them as they are.

# A pause after a large delta lets the next changes merge, as when a large group forms rank by rank.
_LARGE_DELTA_BYTES = 16 << 10
_DELTA_BYTES_PER_SECOND = 4 << 20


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
            sent = view.current
            for part in encoder.snapshot():
                await context.write(part)
            while True:
                await pulses.next()
                older, sent = sent, view.current
                if sent is not older:
                    for part in encoder.delta(older):
                        await context.write(part)
                    if len(part) > _LARGE_DELTA_BYTES:
                        await anyio.sleep(len(part) / _DELTA_BYTES_PER_SECOND)
                elif request.heartbeats:
                    await context.write(encoder.heartbeat())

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
            snapshot = feed.view.current
        for part in _in_parts(await to_thread.run_sync(models, snapshot)):
            reply = pb.Models(revision=snapshot.revision, status=status_message(snapshot.status), models=part)
            await context.write(reply.SerializeToString())


def _in_parts(found: list[Model]) -> Iterator[list[pb.Model]]:
    part: list[pb.Model] = []
    size = 0
    for model in found:
        if size > PART_BYTES:
            yield part
            part, size = [], 0
        part.append(pb.Model(**msgspec.to_builtins(model)))
        size += part[-1].ByteSize()
    yield part


def caller(context: Context) -> str:
    names = context.auth_context().get("x509_common_name")
    return f"{names[0].decode(errors='replace')!r} at {context.peer()}" if names else str(context.peer())
