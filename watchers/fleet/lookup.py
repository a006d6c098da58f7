"""Finding the one worker that a person means."""

import re
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from rollbook.discovery._support.prose import first_few
from rollbook.discovery.errors import InvalidInput, UnknownWorker
from rollbook.discovery.format.keys import format_scope, parse_scope
from rollbook.discovery.format.validation import worker_id

from .entries import Exclusion, Verdict, address_of, has_departed
from .snapshot import Snapshot

_PORTS = {"http": 80, "https": 443}
OWN_HOST = "127.0.0.1", "0.0.0.0"


class WorkerPattern:
    """A worker as a person names it: by its name, its id or the start of a long one, or any spelling of its URL."""

    def __init__(self, text: str) -> None:
        self._text = text.strip()
        self._tail = "/" + self._text.lower()
        self._scheme, self._place = _spelled_out(self._text)
        is_hex = re.fullmatch("/[0-9a-f]{4,}", self._tail)
        self._long_id = is_hex and re.compile(f"[^/]*(?={self._tail})/[0-9a-f]{{12,}}")

    def fits(self, name: str, url: str) -> bool:
        return name == self._text or self.is_id_of(name) or self.is_url(url) or self.starts_id_of(name)

    def is_id_of(self, name: str) -> bool:
        return name.endswith(self._tail) and name.count("/") == 1

    def starts_id_of(self, name: str) -> bool:
        return bool(self._long_id and self._long_id.fullmatch(name))

    def is_url(self, url: str) -> bool:
        scheme, place = _spelled_out(url)
        if not (url and self._place and self._scheme in ("", scheme)):
            return False
        return place == self._place or f"{self._place}:{_PORTS.get(scheme)}" == place

    def gave_id_to(self, name: str) -> bool:
        """Whether the worker's id follows from this URL. A mark that was left behind tells no more of its address."""
        endpoint, _, hex_id = name.rpartition("/")
        given = self._text.rpartition("://")[2].rstrip("/")
        schemes, places = [self._scheme] if self._scheme else _PORTS, (given, given.removesuffix("/v1"))
        return any(worker_id(None, endpoint, f"{scheme}://{place}") == hex_id for scheme in schemes for place in places)


@lru_cache(maxsize=1 << 15)
def _spelled_out(url: str) -> tuple[str, str]:
    """The scheme, and the rest without what makes no difference to `register`."""
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"//{url}")
        if parts.scheme != "nats" and parts.hostname and not re.search("[@?#]", url):
            host, port = parts.hostname.rstrip("."), parts.port or _PORTS.get(parts.scheme)
            path = parts.path.rstrip("/").removesuffix("/v1")
            return parts.scheme, f"{'localhost' if host in OWN_HOST else host}{f':{port}' * bool(port)}{path}"
    scheme, _, rest = url.rpartition("://")
    return scheme, rest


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
    text, meant = text.strip(), WorkerPattern(text)
    found = [each for each in snapshot.verdicts() if meant.is_id_of(each.name) or meant.is_url(each.url)]
    found = found or [each for each in snapshot.verdicts() if meant.fits(each.name, address_of(each))]
    found = found or [each for each in snapshot.verdicts() if has_departed(each) and meant.gave_id_to(each.name)]
    # A Dynamo worker's helper endpoints share its id.
    found = [each for each in found if not (isinstance(each, Exclusion) and each.state == "helper")] or found
    if not found:
        raise UnknownWorker(f"no worker has the name, id or URL {text!r}")
    if len(found) > 1 and not all(meant.is_url(address_of(each)) for each in found):
        raise _ambiguous(text, found)
    return sorted(found, key=lambda verdict: verdict.name)


def _ambiguous(text: str, found: list[Verdict]) -> UnknownWorker:
    names = sorted(verdict.name for verdict in found)
    return UnknownWorker(f"{text!r} is ambiguous; {len(names)} workers match: {first_few(names)}")


def bad_records(snapshot: Snapshot, name: str) -> list[Exclusion]:
    """The worker's records that are being ignored."""
    return sorted((each for each in snapshot.excluded.values() if each.owner == name), key=lambda each: each.name)


def scope_of(text: str) -> str:
    """The narrowest scope that surely holds the worker, so that finding it needs no list of everything."""
    name = re.fullmatch(r"([^/]+)(\.[\w-]+\.[\w-]+)/[0-9a-f]+", text, re.ASCII)
    with suppress(InvalidInput):
        return format_scope(parse_scope(f"{name[1]}/{name[2]}")) if name else ""
    return ""
