"""Turning the words of a command line into values, without pydantic.

New versions of typer import pydantic for this, which costs each command time, and the sidecar memory. So texts and
numbers are converted here, and typer gets only the rest, mistakes included.
"""

from contextlib import suppress
from typing import Any

from typer.core import TyperArgument, TyperOption

_PLAIN: dict[object, Any] = {str: str, int: int, float: float, list[str]: list}


class _Converter:
    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter

    def coerce(self, value: object, **where: object) -> object:
        if value is None:
            return None
        parameter = self._parameter
        with suppress(AttributeError, KeyError, ValueError):
            plain = _PLAIN[parameter.type_descriptor.annotation](value)
            if (parameter.min is None or plain >= parameter.min) and (parameter.max is None or plain <= parameter.max):
                return plain
        return parameter.typers_converter().coerce(value, **where)


def convert_plain_ones() -> None:
    kinds: tuple[Any, ...] = TyperArgument, TyperOption
    for kind in kinds:
        if hasattr(kind, "get_runtime_param") and not hasattr(kind, "typers_converter"):
            kind.typers_converter, kind.get_runtime_param = kind.get_runtime_param, lambda self: _Converter(self)
