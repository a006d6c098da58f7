"""What a rendering needs besides a snapshot, and where it says what it had to leave out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.cards import Role

from ..fleet.selector import Selector
from .http_workers import Location, is_ip
from .one_model import OneModel

DEFAULT_LISTEN = "127.0.0.1:8080"
STAMP = "\0stamp\0"
"""Stands in a rendering for a hash of all the rest of it, by which a router can tell what it has loaded."""
STAMP_PATH = "/rollbook/stamp"


@dataclass(kw_only=True)
class RenderOptions:
    role: Role | None = None
    """The selector's. Routes apply it themselves, since a model is ready or not by all of its roles."""
    departed: frozenset[str] = frozenset()
    """Names that keep their routes, since their workers have left only lately."""
    listen: str = DEFAULT_LISTEN
    addresses: Mapping[str, str] = field(default_factory=dict)
    """The IP address of each host name that resolves."""
    model: OneModel = field(default_factory=OneModel)
    left_out: dict[str, str] = field(default_factory=dict)
    """Filled by the rendering: a reason for each name."""

    @property
    def own_address(self) -> str:
        """Where the proxy reaches its own listener."""
        host, _, port = self.listen.rpartition(":")
        return f"{({'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}).get(host, host)}:{port}"

    @property
    def own_name(self) -> str:
        """What the proxy's global names start with. It has the port, so that one proxy can hold several files."""
        return f"rollbook{self.listen.rpartition(':')[2]}"

    def ip_of(self, location: Location) -> str | None:
        return location.host if is_ip(location.host) else self.addresses.get(location.host)

    def objection_to_address(self, location: Location) -> str:
        """For routers that take neither a host name nor a path."""
        if location.path:
            return "its URL has a path"
        return "" if self.ip_of(location) else f"{location.host} doesn't resolve"


def refuse_preferences(where: Selector) -> None:
    if where.prefer:
        raise InvalidInput("prefer= would be ignored: only a pool follows preferences; use weights or a split")
