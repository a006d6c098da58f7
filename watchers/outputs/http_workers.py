"""The routable workers that a proxy or a monitor can call."""

import ipaddress
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import urlsplit

from rollbook.discovery._support.addresses import check_host
from rollbook.discovery.errors import InvalidInput

from ..fleet.entries import Worker
from ..fleet.snapshot import Snapshot

_URL = re.compile(r"(https?)://(([\w.-]{1,253}|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?)(/[\w./~-]*)?", re.ASCII)
# What `ipaddress` takes, in a tenth of its time.
_IPV4 = re.compile(r"\.".join([r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"] * 4), re.ASCII)


class Location(NamedTuple):
    """The parts of an HTTP URL. None of them needs quoting in any router's syntax."""

    scheme: str
    authority: str
    """The host, and the port if the URL has one."""
    host: str
    """An IPv6 address keeps its brackets."""
    port: int
    path: str


@lru_cache(maxsize=1 << 16)
def locate(url: str) -> Location | None:
    """None for a URL that is not plain HTTP or HTTPS. One bad URL would make a proxy refuse the whole feed."""
    if not (parts := _URL.fullmatch(url)):
        return None
    scheme, authority, host, port, path = parts.groups("")
    number = int(port or (443 if scheme == "https" else 80))
    if not 0 < number < 65536 or (host.startswith("[") and not is_ip(host)):
        return None
    return Location(scheme, authority, host, number, path.rstrip("/"))


@lru_cache(maxsize=1 << 16)
def is_ip(host: str) -> bool:
    """An IPv6 address must be in brackets."""
    if not host.startswith("["):
        return bool(_IPV4.fullmatch(host))
    try:
        return ipaddress.ip_address(host.strip("[]")).version == 6
    except ValueError:
        return False


def http_url(url: str, setting: str) -> str:
    """The error doesn't repeat a URL, which may hold a password."""
    if not locate(url):
        raise InvalidInput(f"{setting} must be http://HOST:PORT or https://HOST:PORT, with no credentials and no query")
    check_host(urlsplit(url).hostname or "")
    return url.rstrip("/")


def host_name(worker: Worker) -> str | None:
    location = locate(worker.url)
    return location.host if location and not is_ip(location.host) else None


def speaks_grpc(worker: Worker) -> bool:
    return worker.labels.get("protocol") == "grpc"


def by_name(snapshot: Snapshot) -> list[Worker]:
    """The routable workers, in an order that keeps an output the same while they are."""
    return sorted(snapshot.workers._trie.values(), key=attrgetter("name"))


def http_workers(
    workers: Iterable[Worker], left_out: dict[str, str], objection: Callable[[Location], str] | None = None
) -> Iterator[tuple[Worker, Location]]:
    """The others are entered in `left_out`, as are those that `objection` gives a reason against."""
    for worker in workers:
        if not (location := locate(worker.url)):
            left_out[worker.name] = "it has no plain HTTP URL"
        elif speaks_grpc(worker):
            left_out[worker.name] = "it has the label protocol=grpc"
        elif objection and (reason := objection(location)):
            left_out[worker.name] = reason
        else:
            yield worker, location
