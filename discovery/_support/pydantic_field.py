"""Letting a record be a pydantic field or a FastAPI response, without importing either."""

from typing import Any

import msgspec


class PydanticField:
    """For a Struct. Its JSON is its own, or that of a document: another Struct, with `of(record)` and `read()`."""

    __slots__ = ()

    @classmethod
    def _document_type(cls) -> Any:
        return cls

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """FastAPI encodes `vars` of what a handler returns, if the handler declares no type."""
        return _jsonable(self)

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, _handler: object) -> Any:
        from pydantic_core import core_schema

        def validate(value: object) -> object:
            if isinstance(value, cls):
                return value
            try:
                document = msgspec.convert(value, cls._document_type())
            except msgspec.ValidationError as error:
                raise ValueError(str(error)) from None
            return document if isinstance(document, cls) else document.read()

        serialization = core_schema.plain_serializer_function_ser_schema(_jsonable)
        return core_schema.no_info_plain_validator_function(validate, serialization=serialization)

    @classmethod
    def __get_pydantic_json_schema__(cls, _schema: object, _handler: object) -> Any:
        (schema,), parts = msgspec.json.schema_components([cls._document_type()], ref_template="{name}")

        def inlined(node: Any) -> Any:  # pydantic resolves only the references that it made.
            if isinstance(node, list):
                return [inlined(each) for each in node]
            if not isinstance(node, dict):
                return node
            own = {name: inlined(each) for name, each in node.items() if name != "$ref"}
            return inlined(parts[node["$ref"]]) | own if "$ref" in node else own

        return inlined(schema) | {"title": cls.__name__}


def _jsonable(record: PydanticField) -> dict[str, Any]:
    kind = record._document_type()
    document = record if isinstance(record, kind) else kind.of(record)
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(document, order="deterministic"))
    return plain
