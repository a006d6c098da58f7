"""Where records live, and the names that people call them by."""

import re
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from .._support.cache import ParseCache
from ..errors import InvalidInput

# In this order they sort next to each other, so that one watch sees a transaction across them whole.
Kind = Literal["instances", "lifecycle", "marks", "mdc"]
KINDS: tuple[Kind, ...] = ("instances", "lifecycle", "marks", "mdc")

MAX_NAME_LENGTH = 253
_UNPRINTABLE = r"\x00-\x1f\x7f-\x9f\ud800-\udfff"  # Controls, and bytes that are not UTF-8.
# Dynamo takes any text as a namespace. Ours may not start or end with a space, which would be a slip of the hand.
_NAMESPACE = re.compile(rf"(?!\s)[^/{_UNPRINTABLE}]{{1,{MAX_NAME_LENGTH}}}(?<!\s)")
_PART = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_NAME_LENGTH}}}")
_RULE = (
    "a namespace is any text without /, and the other parts are made of letters, digits, - and _;"
    " end a namespace that has a dot with a slash, as in team.a/.backend.generate"
)
_ENDPOINT_PATH = rf"([^/{_UNPRINTABLE}]+)/([^/.{_UNPRINTABLE}]+)/([^/.{_UNPRINTABLE}]+)"
_FOLDER = re.compile(rf"v1/({'|'.join(KINDS)})/{_ENDPOINT_PATH}")
_HEX_DIGITS = b"0123456789abcdef"
_ADAPTER_KEY = re.compile(rf"v1/mdc/{_ENDPOINT_PATH}/([0-9a-f]{{1,16}})/([^{_UNPRINTABLE}]+)")
_MANIFEST_KEY = re.compile(rf"v1/manifests/([^/{_UNPRINTABLE}]+)/([^{_UNPRINTABLE}]+)")
MAX_MODEL_NAME = 1024
MANIFESTS = "v1/manifests/"

Scope = tuple[str, ...]


def parse_scope(text: str | None) -> Scope:
    """Nothing, a namespace, `namespace.component`, or a whole endpoint. A `/` ends a namespace that has dots."""
    if not text:
        return ()
    if parts := _split_path(text):
        return parts
    raise InvalidInput(f"the scope {text!r} is not NAMESPACE[.COMPONENT[.ENDPOINT]]; {_RULE}")


def format_scope(scope: Scope) -> str:
    """What `parse_scope` reads back."""
    return ".".join((f"{scope[0]}/", *scope[1:]) if scope and "." in scope[0] else scope)


def overlap(one: Scope, other: Scope) -> bool:
    """Whether a worker can be in both."""
    return one[: len(other)] == other[: len(one)]


def parse_endpoint(text: str) -> str:
    parts = _split_path(text)
    if len(parts) != 3:
        raise InvalidInput(f"the endpoint {text!r} is not NAMESPACE.COMPONENT.ENDPOINT; {_RULE}")
    return ".".join(parts)


def check_namespace(text: str) -> str:
    if not _NAMESPACE.fullmatch(text):
        raise InvalidInput(
            f"the namespace {text[:100]!r} must be 1 to {MAX_NAME_LENGTH} printable characters, unpadded, without /"
        )
    return text


def check_model_name(text: str) -> None:
    if not 0 < len(text) <= MAX_MODEL_NAME or text != text.strip() or re.search(f"[{_UNPRINTABLE}]", text):
        raise InvalidInput(f"a model's name must be 1 to {MAX_MODEL_NAME:,} characters on one line, and unpadded")


def _split_path(text: str) -> Scope:
    """Nothing if it is malformed."""
    dotted, slash, rest = text.removeprefix("dyn://").rpartition("/")
    first, *others = rest.split(".")
    namespace = dotted if slash and not first else dotted + slash + first
    fits = len(others) < 3 and _NAMESPACE.fullmatch(namespace) and all(map(_PART.fullmatch, others))
    return (namespace, *others) if fits else ()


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

    def span(self, kind: Kind | Literal["manifests", "frontends"], scope: Scope) -> tuple[bytes, bytes]:
        stem = self.prefix + "/".join(("v1", kind, *scope)).encode()
        return stem + b"/", stem + b"0"  # "0" follows "/".

    def key(self, kind: Kind, name: str) -> bytes:
        return self.prefix + "/".join(("v1", kind, *split_name(name))).encode()

    def cards(self, name: str) -> tuple[bytes, bytes]:
        """A worker's base card and its adapters."""
        base = self.key("mdc", name)
        return base, base + b"0"

    def manifests(self, namespace: str) -> tuple[bytes, bytes]:
        return self.span("manifests", (namespace,))

    def manifest_key(self, namespace: str, model: str) -> bytes:
        return self.manifests(namespace)[0] + model.encode()

    def frontend_key(self, scope: Scope, id: str) -> bytes:
        """Outside `everything`, so that no frontend hears another."""
        return self.span("frontends", scope[:1] or ("*",))[0] + id.encode()

    def parse_manifest(self, key: bytes) -> tuple[str, str] | None:
        """The namespace and the model of a well-formed key."""
        match = _MANIFEST_KEY.fullmatch(key.removeprefix(self.prefix).decode("utf-8", "surrogateescape"))
        return (match[1], match[2]) if match else None

    def scopes(self, key: bytes) -> list[Scope]:
        """Every scope whose list would hold the key, if it is a worker's."""
        return _folders[key.removeprefix(self.prefix).rpartition(b"/")[0]].scopes

    def manifests_namespace(self, key: bytes) -> str | None:
        """The namespace whose scopes all list this key, if it lies among the manifests."""
        parts = key.removeprefix(self.prefix).decode(errors="surrogateescape").split("/", 3)
        return parts[2] if len(parts) > 2 and parts[1] == "manifests" else None

    def parse(self, key: bytes) -> tuple[str, str, str | None] | None:
        """The kind, worker's name and adapter suffix of a well-formed key."""
        key = key.removeprefix(self.prefix)
        path, _, last = key.rpartition(b"/")
        folder = _folders[path]
        if folder.kind and 0 < len(last) <= 16 and not last.strip(_HEX_DIGITS):
            return folder.kind, folder.stem + last.decode(), None
        if match := _ADAPTER_KEY.fullmatch(key.decode("utf-8", "surrogateescape")):
            namespace, component, endpoint, hex_id, suffix = match.groups()
            return "mdc", f"{namespace}.{component}.{endpoint}/{hex_id}", suffix
        return None

    def printable(self, key: bytes) -> str:
        """The key as text, with escapes that keep different keys different."""
        return _escaped(key.removeprefix(self.prefix).decode(errors="surrogateescape"))


def manifest_name(namespace: str, model: str) -> str:
    """Its key, without the tenant's prefix."""
    return _escaped(f"{MANIFESTS}{namespace}/{model}")


def _escaped(text: str) -> str:
    if text.isprintable() and "\\" not in text:
        return text
    return "".join(each if each.isprintable() and each != "\\" else ascii(each)[1:-1] for each in text)


def scopes_of(name: str) -> list[Scope]:
    """Every scope that holds a worker's name, or a printable key."""
    parts = name.split("/")
    return _prefixes(tuple(parts[0].rsplit(".", 2) if len(parts) == 2 else parts[2:-1][:3]))


class _Folder(Struct, frozen=True, gc=False):
    """What follows from a key without its last part."""

    scopes: list[Scope]
    kind: str = ""
    """Of its records, if it is a well-formed endpoint's."""
    stem: str = ""
    """How the names of that endpoint's workers begin."""


def _read_folder(path: bytes) -> _Folder:
    text = path.decode(errors="surrogateescape")
    parts, match = text.split("/"), _FOLDER.fullmatch(text)
    scopes = _prefixes(tuple(parts[2:5])) if len(parts) > 1 and parts[1] in KINDS else []
    return _Folder(scopes, match[1], f"{match[2]}.{match[3]}.{match[4]}/") if match else _Folder(scopes)


_folders = ParseCache(_read_folder, 1 << 20)


def _prefixes(path: Scope) -> list[Scope]:
    return [path[:depth] for depth in range(len(path) + 1)]
