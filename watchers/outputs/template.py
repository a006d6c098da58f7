"""A user's Jinja template, as a format."""

import json
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from rollbook.discovery._support.files import read_text
from rollbook.discovery.errors import InvalidInput

from ..fleet.entries import Worker
from ..fleet.snapshot import Snapshot
from .feeds import Format
from .http_workers import Location, locate
from .options import STAMP, RenderOptions
from .routes import Route, routes, spelled_out

_MOST_CHARACTERS = 64 << 20
_MOST_BITS = 1 << 16
_VARIABLES = "workers", "routes", "revision", "stamp"
_UNUSUAL = re.compile(r"[^\w./:=@+-]")
_METHODS = frozenset(dir(dict))
_NOWHERE = Location("", "", "", 0, "")


def template_format(path: Path) -> Format:
    """Raises for a file that can't be read or parsed, or that names a variable which there is not."""
    with _told_by_line(path):
        source = read_text(path)
        if "\0" in source:
            raise InvalidInput("the file is not UTF-8 text; save it as UTF-8")
        if not source.strip():
            raise InvalidInput("the template is empty")
        environment = _Sandbox(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
        environment.policies["json.dumps_function"] = lambda value, **options: json.dumps(_exact(value), **options)
        parsed = environment.parse(source)
        if list(meta.find_referenced_templates(parsed)):
            raise InvalidInput("a template can't include, import or extend another file")
        template, used = environment.from_string(parsed), meta.find_undeclared_variables(parsed)
        assigned = {node.name for node in parsed.find_all(jinja2.nodes.Name) if node.ctx != "load"}
        if unknown := used - assigned - set(_VARIABLES):
            raise InvalidInput(f"there is no variable {min(unknown)!r}; there are {', '.join(_VARIABLES)}")

    def make(snapshot: Snapshot, options: RenderOptions) -> str:
        variables: dict[str, object] = {"revision": snapshot.revision, "stamp": STAMP}
        # A worker is in a route for each of its names. This lasts one rendering, since a template can change its data.
        described = cache(lambda name: _worker(snapshot.workers[name]))
        if "workers" in used:
            variables["workers"] = [described(name).copy() for name in sorted(snapshot.workers)]
        if "routes" in used:
            variables["routes"] = [_route(each, described) for each in routes(snapshot, options)]
        parts, size = [], 0
        with _told_by_line(path):
            for part in template.generate(variables):
                parts.append(part)
                if (size := size + len(part)) > _MOST_CHARACTERS:
                    raise InvalidInput(f"it writes more than {_MOST_CHARACTERS >> 20} MiB")
            return "".join(parts)

    return Format(make)


@contextmanager
def _told_by_line(path: Path) -> Iterator[None]:
    """A template is a program, and can raise anything."""
    try:
        yield
    except Exception as error:
        lines = [
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == "<template>"
        ]
        line = getattr(error, "lineno", None) or (lines and lines[-1])
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "message", error)
        raise InvalidInput(f"{path}{f', line {line}' if line else ''}: {cause}") from None


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """As Jinja's, without the exception that each field costs there."""
        is_field = type(obj) is dict and attribute in obj and attribute not in _METHODS
        return obj[attribute] if is_field else super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """One such operation could take all memory, and can't be interrupted."""
        for one, times in ((left, right), (right, left)) if operator == "*" else ():
            if isinstance(one, str | list | tuple) and isinstance(times, int) and len(one) * times > _MOST_CHARACTERS:
                raise InvalidInput("the result of * is too large")
        if (
            operator == "**"
            and isinstance(left, int)
            and isinstance(right, int)
            and left.bit_length() * right > _MOST_BITS
        ):
            raise InvalidInput("the result of ** is too large")
        return super().call_binop(context, operator, left, right)


class _Spelled(str):
    """Text from a card, with each character that some syntax could act on spelled out. `tojson` gives the original."""

    _original: str


@lru_cache(maxsize=4096)
def _text(text: str) -> str:
    if not _UNUSUAL.search(text):
        return text
    spelled = _Spelled(_UNUSUAL.sub(spelled_out, text))
    spelled._original = text
    return spelled


def _exact(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_exact(key): _exact(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_exact, value))
    if isinstance(value, jinja2.Undefined):
        value._fail_with_undefined_error()
    return value._original if isinstance(value, _Spelled) else value


def _worker(worker: Worker) -> dict[str, Any]:
    """Plain data, so that a template can reach nothing else through it."""
    location = locate(worker.url)
    scheme, _, host, port, path = location or _NOWHERE
    return {
        "name": _text(worker.name),
        "id": worker.id,
        "namespace": _text(worker.namespace),
        "url": worker.url if location else _text(worker.url),
        "scheme": scheme,
        "host": host,
        "port": port,
        "path": path,
        "address": host and f"{host}:{port}",
        "model": _text(worker.model),
        "aliases": list(map(_text, worker.aliases)),
        "adapters": list(map(_text, sorted(worker.adapters))),
        "role": worker.role,
        "taints": list(map(_text, sorted(worker.taints))),
        "labels": {_text(key): _text(value) for key, value in worker.labels.items()},
        "weight": worker.weight,
    }


def _route(route: Route, described: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    weighted = zip(route.servers, route.weights(), strict=True)
    return {
        "model": _text(route.model),
        "id": route.id,
        "prefix": route.prefix,
        "workers": [described(each.worker.name) | {"share": each.share, "weight": weight} for each, weight in weighted],
    }
