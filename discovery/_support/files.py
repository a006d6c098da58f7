"""Reading a user's file: text, TOML, YAML or JSON."""

import json
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from ..errors import InvalidInput

MAX_FILE_BYTES = 4 << 20
# With its aliases written out, a YAML file may be this large. Each value counts as its text and 16 bytes more.
MAX_EXPANDED_BYTES = 32 << 20


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InvalidInput(f"the file is larger than {MAX_FILE_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidInput(str(error.strerror)) from None
    except UnicodeError:
        raise InvalidInput("the file is not UTF-8 text; save it as UTF-8") from None


def read_table(path: Path) -> dict[str, Any]:
    """An error starts with the path."""
    try:
        return _parse_table(path)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def _parse_table(path: Path) -> dict[str, Any]:
    if (parse := _PARSERS.get(path.suffix.lower())) is None:
        raise InvalidInput("the file's name must end in .toml, .yaml, .yml or .json")
    text = read_text(path)
    try:
        document = parse(text)
    except RecursionError:
        raise InvalidInput("the file is nested too deeply") from None
    except (ValueError, yaml.YAMLError) as error:
        lines = str(error).replace('in "<unicode string>",', "at").splitlines()
        # YAML's errors quote the file in indented lines, which could hold a secret.
        raise InvalidInput(" ".join(line.strip() for line in lines if line[:4].strip())) from None
    if not isinstance(document, dict):
        raise InvalidInput("the file must hold a table of fields")
    return document


def _refuse_repeats(names: Iterable[str]) -> None:
    """YAML and JSON parsers would silently keep the last."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidInput(f"the field {name!r} is given twice")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_repeats(name for name, _ in pairs)
    return dict(pairs)


class _YamlLoader(yaml.composer.Composer, yaml.CSafeLoader):
    """libyaml parses several times as fast. Python still composes the nodes, so that each can be checked."""

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        node = super().compose_node(parent, index)
        if isinstance(node, yaml.Node) and node not in self._sizes:
            self._sizes[node] = self._expanded_size(node)
        return node

    def _expanded_size(self, node: yaml.Node) -> int:
        if node.end_mark is None:
            raise InvalidInput(f"the value at line {node.start_mark.line + 1} holds an alias of itself")
        if isinstance(node, yaml.ScalarNode):
            return 16 + len(node.value)
        parts = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(key.value for key, _ in parts if isinstance(key, yaml.ScalarNode))
            parts = chain.from_iterable(parts)
        if (size := 16 + sum(self._sizes[part] for part in parts)) > MAX_EXPANDED_BYTES:
            line = node.start_mark.line + 1
            raise InvalidInput(f"the aliases at line {line} expand to more than {MAX_EXPANDED_BYTES >> 20} MiB")
        return size


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".json": lambda text: json.loads(text, object_pairs_hook=_json_object),
    **dict.fromkeys((".yaml", ".yml"), lambda text: yaml.load(text, _YamlLoader)),
}
