"""`events`."""

import re
import time
from datetime import datetime, timedelta
from typing import Annotated

from typer import Option

from rollbook.discovery import InvalidInput
from rollbook.discovery.format.keys import parse_scope
from rollbook.watchers import connect_relay
from rollbook.watchers.monitoring.events import Event, EventQuery
from rollbook.watchers.monitoring.remote import read_events
from rollbook.watchers.outputs.snapshot_json import encode

from ..acting import seconds_of
from ..options import ScopeArgument, WideOption, as_registered
from ..output import date, print_lines, warn
from ..runner import command
from ..streams import write

Text = str | None

_FOR_PEOPLE = 100


@command(endless="follow")
async def events(
    scope: ScopeArgument = "",
    worker: Annotated[Text, Option("--worker", metavar="WORKER", help="Only those of this name, id or URL.")] = None,
    model: Annotated[Text, Option(metavar="NAME", help="Only those of this model and its workers.")] = None,
    since: Annotated[Text, Option(metavar="TIME", help="An age (2h), a time (03:00), or a date and time.")] = None,
    until: Annotated[Text, Option(metavar="TIME", help="Likewise.")] = None,
    last: Annotated[
        int | None,
        Option(min=1, max=10**9, metavar="N", help="The newest N. [default: 100; all with --since or --json]"),
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on with each new event.")] = False,
    wide: WideOption = False,
    json: Annotated[bool, Option("--json", help="Print each event as one line of JSON.")] = False,
    relay: Annotated[
        Text, Option(metavar="HOST:PORT,...", help="A `rollbook serve`. [default: ROLLBOOK_RELAY, or localhost]")
    ] = None,
) -> None:
    """Show what has happened: joins, state changes, crashes and stops, marks, drains, manifests and alarms.

    `rollbook serve` keeps them. Where its log lacks events, a gap says so.

    \b
      rollbook events --model llama --since 2h
      rollbook events --since '2027-01-02 03:00' --until 03:30
    """
    if "" in (worker, model):
        raise InvalidInput("--worker or --model is empty; give one, or leave it out")
    start = _moment("--since", since)
    end = _moment("--until", until, start)
    if 0 < end < start:
        raise InvalidInput("--until is before --since")
    most = last or (0 if since or json else _FOR_PEOPLE)
    async with connect_relay(relay) as source:
        worker = worker and await as_registered(worker, source.addresses)
        query = EventQuery(scope=parse_scope(scope), worker=worker or "", model=model or "", since=start, until=end)
        count = 0
        async for batch in read_events(source, query, most, follow):
            count += len(batch)
            if json:
                write(b"".join(encode(each) + b"\n" for each in batch))
            else:
                print_lines(map(_line, batch), wide)
    if not json and not count:
        warn("no event matches")
    elif count == most and not last:
        warn(f"these are the newest {most}; for more, give --last or --since")


def _moment(flag: str, text: str | None, after: float = 0) -> float:
    """A date with no zone is in local time. A time of day is the first that follows `after`, or else the latest."""
    if text is None:
        return 0
    if clock := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?", text.strip()):
        hour, minute, second = map(int, clock.groups("0"))
        start = datetime.fromtimestamp(after) if after else datetime.now() - timedelta(days=1)
        moment = start.replace(hour=hour, minute=minute, second=second, microsecond=0)
        return (moment + timedelta(days=moment < start)).timestamp()
    try:
        return max(1, time.time() - (seconds_of(flag, text.strip()) or 0))
    except InvalidInput:
        try:
            return max(1, datetime.fromisoformat(text.strip()).timestamp())
        except (ValueError, OverflowError, OSError):
            raise InvalidInput(
                f"{flag} is {text!r}; give an age such as 15m, or a time such as 03:00 or 2027-01-02T03:00"
            ) from None


def _line(event: Event) -> str:
    whom = filter(
        None, (event.model or event.namespace, event.url and f"at {event.url}", event.worker and f"({event.worker})")
    )
    what = event.message + (f"; by {event.by}" if event.by else "")
    return f"{date(event.time)}  {event.kind:<8}  " + ": ".join(filter(None, (" ".join(whom), what)))
