"""Where records live, and the names that people call them by."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from ..errors import InvalidInput

# In this order they sort next to each other, so that one watch sees a transaction across them whole.
Kind = Literal["instances", "lifecycle", "marks", "mdc"]
KINDS: tuple[Kind, ...] = ("instances", "lifecycle", "marks", "mdc")

MAX_NAME_LENGTH = 253
_PART = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_NAME_LENGTH}}}")
# Readers take more than writers: any visible ASCII, and a namespace with dots.
_KEY = re.compile(
    r"v1/(instances|lifecycle|marks|mdc)/([!-.0-~]+)/([!-,0-~-]+)/([!-,0-~-]+)/([0-9a-f]{1,16})(?:/([!-~]+))?"
)

Scope = tuple[str, ...]


def parse_scope(text: str | None) -> Scope:
    """Nothing, a namespace, `namespace.component`, or a whole endpoint."""
    parts = tuple(text.removeprefix("dyn://").split(".")) if text else ()
    if len(parts) > 3 or not all(map(_PART.fullmatch, parts)):
        raise InvalidInput(
            f"the scope {text!r} is not NAMESPACE[.COMPONENT[.ENDPOINT]], made of letters, digits, - and _"
        )
    return parts


def parse_endpoint(text: str) -> str:
    parts = text.removeprefix("dyn://").split(".")
    if len(parts) != 3 or not all(map(_PART.fullmatch, parts)):
        raise InvalidInput(
            f"the endpoint {text!r} is not NAMESPACE.COMPONENT.ENDPOINT, made of letters, digits, - and _"
        )
    return ".".join(parts)


def split_name(name: str) -> tuple[str, str, str, str]:
    """A worker's namespace, component, endpoint and hex id."""
    path, _, hex_id = name.rpartition("/")
    namespace, component, endpoint = path.rsplit(".", 2)
    return namespace, component, endpoint, hex_id


@dataclass(frozen=True)
class Keyspace:
    """The keys under one tenant's prefix. A span is a first key, and the key after the last."""

    prefix: bytes = b""

    @property
    def everything(self) -> tuple[bytes, bytes]:
        return self.prefix + b"v1/instances/", self.prefix + b"v1/mdc0"

    def span(self, kind: Kind, scope: Scope) -> tuple[bytes, bytes]:
        stem = self.prefix + "/".join(("v1", kind, *scope)).encode()
        return stem + b"/", stem + b"0"  # "0" follows "/".

    def key(self, kind: Kind, name: str) -> bytes:
        return self.prefix + "/".join(("v1", kind, *split_name(name))).encode()

    def cards(self, name: str) -> tuple[bytes, bytes]:
        """A worker's base card and its adapters."""
        base = self.key("mdc", name)
        return base, base + b"0"

    def scopes(self, key: bytes) -> list[Scope]:
        """Every scope whose list would hold the key."""
        return _scopes_of_folder(key[len(self.prefix) : key.rfind(b"/")])

    def parse(self, key: bytes) -> tuple[str, str, str | None] | None:
        """The kind, worker's name and adapter suffix of a well-formed key."""
        match = _KEY.fullmatch(key.decode("latin-1"), len(self.prefix))
        if match is None:
            return None
        kind, namespace, component, endpoint, hex_id, suffix = match.groups()
        if suffix is not None and kind != "mdc":
            return None
        return kind, f"{namespace}.{component}.{endpoint}/{hex_id}", suffix

    def printable(self, key: bytes) -> str:
        """The key as text, with escapes that keep different keys different."""
        return key[len(self.prefix) :].decode("latin-1").encode("unicode_escape").decode()


def scopes_of(name: str) -> list[Scope]:
    """Every scope that holds a worker's name, or a printable key."""
    parts = name.split("/")
    return _prefixes(tuple(parts[0].rsplit(".", 2) if len(parts) == 2 else parts[2:-1][:3]))


@lru_cache(maxsize=4096)
def _scopes_of_folder(folder: bytes) -> list[Scope]:
    parts = folder.decode("latin-1").split("/")
    return _prefixes(tuple(parts[2:5])) if len(parts) > 1 and parts[1] in KINDS else []


def _prefixes(path: Scope) -> list[Scope]:
    return [path[:depth] for depth in range(len(path) + 1)]
