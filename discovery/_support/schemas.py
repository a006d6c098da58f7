"""Checking what people write, with pydantic.

Each record is defined once, as a msgspec Struct, and its pydantic model is derived from that. Import this module
only when there is a file to read: pydantic costs a process 50 ms and 9 MiB.
"""

import difflib
from collections.abc import Callable, Collection, Iterator
from functools import reduce
from operator import or_
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
import pydantic
from msgspec import Struct, inspect
from pydantic import ConfigDict, Field

from .mistakes import Mistake, Place, refuse

S = TypeVar("S", bound=Struct)

_SCALARS: dict[type, Any] = {inspect.StrType: str, inspect.IntType: int, inspect.FloatType: float}
_LIMITS = "gt", "ge", "lt", "le", "min_length", "max_length", "pattern"
_MESSAGES = {
    "missing": "it must be given",
    "model_type": "it should be a table of fields",
    "dict_type": "it should be a table",
    "list_type": "it should be a list",
    "string_type": "it should be text",
}


class Schema(Generic[S]):
    """The shape of a file that holds one record.

    Nothing is coerced, and an unknown field is a mistake, except in the `lenient` records. `advice` may say
    where an unknown field of a record belongs. No message repeats a value, which could be a secret.
    """

    def __init__(
        self,
        record: type[S],
        *,
        lenient: Collection[type[Struct]] = (),
        advice: Callable[[Place], str | None] = lambda _: None,
    ) -> None:
        self._record, self._lenient, self._advice = record, lenient, advice
        self._models: dict[type, Any] = {}
        self._shape = inspect.type_info(record)
        self._model: type[pydantic.BaseModel] = self._annotation(self._shape)

    def read(self, document: object, source: object = "") -> S:
        """Raises `Mistakes`, with all that are there."""
        refuse(self.mistakes(document), source)
        try:
            return msgspec.convert(document, self._record)
        except msgspec.ValidationError as error:  # A rule in a record's `__post_init__`.
            refuse([Mistake((), str(error).replace("$.", ""))], source)
            raise

    def mistakes(self, document: object) -> Iterator[Mistake]:
        try:
            self._model.model_validate(document)
        except pydantic.ValidationError as error:
            for each in error.errors(include_url=False):
                place, kind = tuple(step for step in each["loc"] if step != "[key]"), each["type"]
                message = _MESSAGES.get(kind) or each["msg"].replace("Input should", "it should")
                if kind == "extra_forbidden":
                    message = self._advice(place) or self._unknown(place)
                elif kind == "string_type" and not isinstance(each["input"], list | dict | None):
                    message += "; put it in quotes"
                yield Mistake(place, message)

    def json_schema(self) -> dict[str, Any]:
        return {"$schema": "https://json-schema.org/draft/2020-12/schema", **self._model.model_json_schema()}

    def _unknown(self, place: Place) -> str:
        shape = self._shape
        for step in place[:-1]:
            shape = _inside(shape, step)
        near = difflib.get_close_matches(str(place[-1])[:100], _fields(shape), 1)
        return "unknown field" + "".join(f"; did you mean {name!r}?" for name in near)

    def _annotation(self, shape: inspect.Type) -> Any:
        limits = {name: limit for name in _LIMITS if (limit := getattr(shape, name, None)) is not None}
        match shape:
            case inspect.Metadata():
                return Annotated[self._annotation(shape.type), Field(json_schema_extra=shape.extra_json_schema)]
            case inspect.StrType() | inspect.IntType() | inspect.FloatType():
                return Annotated[_SCALARS[type(shape)], Field(strict=True, **limits)]
            case inspect.BoolType():
                return pydantic.StrictBool
            case inspect.NoneType():
                return type(None)
            case inspect.AnyType():
                return Any
            case inspect.LiteralType():
                return Literal[shape.values]
            case inspect.UnionType():
                return reduce(or_, map(self._annotation, shape.types))
            case inspect.CollectionType():
                return Annotated[list[self._annotation(shape.item_type)], Field(**limits)]  # type: ignore[misc]
            case inspect.DictType():
                return dict[self._annotation(shape.key_type), self._annotation(shape.value_type)]  # type: ignore[misc]
            case inspect.StructType():
                if shape.cls not in self._models:
                    self._models[shape.cls] = self._derive(shape)
                return self._models[shape.cls]
        raise TypeError(f"a file can't hold {shape}")

    def _derive(self, shape: inspect.StructType) -> Any:
        def described(field: inspect.Field) -> Any:
            if field.required:
                return Field(alias=field.encode_name)
            if isinstance(field.default, str | int | float):
                return Field(field.default, alias=field.encode_name)
            return Field(default_factory=lambda: None, alias=field.encode_name)  # The schema shows no default.

        # Numbered, since pydantic keeps some names for itself.
        fields: Any = {
            f"field_{number}": (self._annotation(field.type), described(field))
            for number, field in enumerate(shape.fields)
        }
        config = ConfigDict(extra="ignore" if shape.cls in self._lenient else "forbid")
        return pydantic.create_model(shape.cls.__name__.lstrip("_"), __config__=config, **fields)


def _bare(shape: inspect.Type) -> inspect.Type:
    """Without its description, and without `| None`."""
    if isinstance(shape, inspect.Metadata):
        return _bare(shape.type)
    if isinstance(shape, inspect.UnionType):
        return _bare(next(each for each in shape.types if not isinstance(each, inspect.NoneType)))
    return shape


def _fields(shape: inspect.Type) -> dict[str, inspect.Type]:
    return {field.encode_name: field.type for field in getattr(_bare(shape), "fields", ())}


def _inside(shape: inspect.Type, step: str | int) -> inspect.Type:
    match bare := _bare(shape):
        case inspect.CollectionType():
            return bare.item_type
        case inspect.DictType():
            return bare.value_type
    return _fields(bare)[str(step)]
