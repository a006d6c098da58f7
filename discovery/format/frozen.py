"""Read-only JSON, for records that many readers share. It equals, encodes and copies as plain dicts and lists."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from msgspec import Struct
from msgspec.structs import force_setattr

V = TypeVar("V")


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("this value is read-only, since other readers share it; change a copy")


class FrozenDict(dict[str, V]):
    __slots__ = ()

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class FrozenList(list[V]):
    __slots__ = ()

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


NOTHING: Mapping[str, Any] = FrozenDict()
_MUTABLE = frozenset({dict, list})


def frozen(value: Any) -> Any:
    """A copy in which no dict or list, at any depth, can be changed."""
    if type(value) is dict:
        return FrozenDict({key: frozen(each) for key, each in value.items()}) if value else NOTHING
    return FrozenList(map(frozen, value)) if type(value) is list else value


def freeze(record: Struct, *fields: str) -> None:
    for name in fields:
        if type(value := getattr(record, name)) in _MUTABLE:
            force_setattr(record, name, frozen(value))
