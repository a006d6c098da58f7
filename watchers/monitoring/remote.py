"""Asking a `rollbook serve` for what only it remembers."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

import msgspec

from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery.errors import Unreachable
from rollbook.discovery.format.keys import format_scope

from ..fleet.entries import ModelKey
from ..fleet.model_reports import ModelReport
from ..fleet.selector import Selector
from ..sources.relay import Relay
from ..wire import discovery_pb2 as pb
from ..wire.messages import fields_of, selector_message
from .events import Event, EventQuery


async def read_events(
    relay: Relay, query: EventQuery, last: int = 0, follow: bool = False
) -> AsyncIterator[list[Event]]:
    """In batches. A follower that loses its server goes on where it was, or else at another, after a `gap`."""
    fields: dict[str, Any] = asdict(query) | {"scope": format_scope(query.scope)}
    request = pb.EventsRequest(**fields, last=last, follow=follow)
    backoff, is_cut_off = Backoff(), False
    while True:
        try:
            async with aclosing(relay.ask("Events", request, pb.EventBatch)) as batches:
                async for batch in batches:
                    if is_cut_off:
                        same = batch.log == request.log
                        yield [_gap("the relay is back" if same else "this is another log, so events may be missing")]
                    if batch.events:
                        yield [Event(**fields_of(each, Event)) for each in batch.events]
                    request.log, request.after, request.last, is_cut_off = batch.log, batch.end, 0, False
                    request.resume_at = batch.time
            if not follow or query.until:
                return
        except Unreachable as error:
            if not (follow and request.log):
                raise
            if not is_cut_off:
                yield [_gap(f"a gap begins: {error}")]
            is_cut_off = True
        await backoff.pause()


def _gap(message: str) -> Event:
    return Event(time=round(time.time(), 3), kind="gap", message=message)


async def read_models(relay: Relay, scope: str, where: Selector) -> list[ModelReport]:
    request = pb.FleetRequest(scope=scope, selector=selector_message(where))
    return [_read_model(each) async for part in relay.ask("ListModels", request, pb.Models) for each in part.models]


def _read_model(message: pb.Model) -> ModelReport:
    def whole(each: Any) -> dict[str, Any]:
        return {field.name: getattr(each, field.name) for field in each.DESCRIPTOR.fields}

    fields = whole(message) | {name: list(getattr(message, name)) for name in ("lacks", "differing", "below_minimum")}
    fields |= {
        "roles": dict(sorted(message.roles.items())),
        "capacity": whole(message.capacity),
        "min_ready": message.min_ready if message.HasField("min_ready") else None,
        "since": message.since or None,
        "causes": [whole(each) | {"since": each.since or None} for each in message.causes],
    }
    return msgspec.convert(fields, ModelReport)


async def prune_models(relay: Relay, scope: str, model: str) -> list[ModelKey]:
    """Each server has a memory of its own, so every one is asked."""
    request, pruned = pb.PruneRequest(scope=scope, model=model), set[ModelKey]()
    for server in await relay.servers():
        async for part in relay.ask("PruneModels", request, pb.Models, server):
            pruned.update((each.namespace, each.name) for each in part.models)
    return sorted(pruned)
