"""`rollbook.v1.Discovery`: the call that reads the event log."""

import math
import time

import anyio
from msgspec.structs import asdict

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.keys import parse_scope

from ..monitoring.events import EventQuery
from ..wire import discovery_pb2 as pb
from .context import Context
from .hub import Hub

# With the longest texts, still within a default client's 4 MiB.
_PER_BATCH = 150
# Lets events gather, so that a busy fleet doesn't wake each follower for each.
_PAUSE = 0.05


async def send_events(hub: Hub, request: pb.EventsRequest, context: Context) -> None:
    if not all(0 <= each < math.inf for each in (request.since, request.until, request.resume_at)):
        raise InvalidInput("a time must be in seconds since 1970")
    log, last = hub.history.events, request.last or None
    after, since = (
        (request.after, request.since) if request.log == log.id else (0, max(request.since, request.resume_at))
    )
    scope = parse_scope(request.scope)
    query = EventQuery(scope=scope, worker=request.worker, model=request.model, since=since, until=request.until)
    while True:
        found, end, now = log.query(query, last=last, after=after), log.end, time.time()
        for start in range(0, len(found) or 1, _PER_BATCH):
            some, is_last = found[start : start + _PER_BATCH], start + _PER_BATCH >= len(found)
            reached = (end, now) if is_last else (some[-1].number, some[-1].time)
            events = [pb.Event(**asdict(each)) for each in some]
            await context.write(
                pb.EventBatch(events=events, log=log.id, end=reached[0], time=reached[1]).SerializeToString()
            )
        if not request.follow or 0 < query.until < now:
            return
        after, last = end, None
        with anyio.move_on_after(hub.timing.heartbeat):
            await log.grown(after)
            await anyio.sleep(_PAUSE)
