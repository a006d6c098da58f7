"""Finding the one worker that a person means."""

import re
from contextlib import suppress

from rollbook.discovery.errors import InvalidInput, UnknownWorker
from rollbook.discovery.format.keys import format_scope, parse_scope

from .entries import Exclusion, Verdict
from .snapshot import Snapshot

_MOST_NAMED = 5


def find(snapshot: Snapshot, text: str) -> Verdict:
    """By name, or by an id or URL that is unambiguous. A long id's first four digits or more will do."""
    found = find_all(snapshot, text)
    if len(found) > 1:
        raise _ambiguous(text, found)
    return found[0]


def find_all(snapshot: Snapshot, text: str) -> list[Verdict]:
    """As `find`, but a URL stands for every worker there: an engine with several models has one for each."""
    if verdict := snapshot.get(text):
        return [verdict]
    text = text.strip()
    tail, url = "/" + text.lower(), text.rstrip("/")
    found = [
        verdict
        for verdict in snapshot.verdicts()
        if (verdict.name.endswith(tail) and verdict.name.count("/") == 1)
        or (url and url in (verdict.url, verdict.url.partition("://")[2]))
    ]
    if not found and re.fullmatch("/[0-9a-f]{4,}", tail):
        long_id = re.compile(f"[^/]*(?={tail})/[0-9a-f]{{12,}}")
        found = [verdict for verdict in snapshot.verdicts() if long_id.fullmatch(verdict.name)]
    # A Dynamo worker's helper endpoints share its id.
    found = [each for each in found if not (isinstance(each, Exclusion) and each.state == "helper")] or found
    if not found:
        raise UnknownWorker(f"no worker has the name, id or URL {text!r}")
    if len(found) > 1 and not all(url in (each.url, each.url.partition("://")[2]) for each in found):
        raise _ambiguous(text, found)
    return sorted(found, key=lambda verdict: verdict.name)


def _ambiguous(text: str, found: list[Verdict]) -> UnknownWorker:
    names = sorted(verdict.name for verdict in found)
    return UnknownWorker(f"{text!r} is ambiguous; {len(names)} workers match: {', '.join(names[:_MOST_NAMED])}")


def bad_records(snapshot: Snapshot, name: str) -> list[Exclusion]:
    """The worker's records that are being ignored."""
    return sorted((each for each in snapshot.excluded.values() if each.owner == name), key=lambda each: each.name)


def scope_of(text: str) -> str:
    """The narrowest scope that surely holds the worker, so that finding it needs no list of everything."""
    name = re.fullmatch(r"([^/]+)(\.[\w-]+\.[\w-]+)/[0-9a-f]+", text, re.ASCII)
    with suppress(InvalidInput):
        return format_scope(parse_scope(f"{name[1]}/{name[2]}")) if name else ""
    return ""
