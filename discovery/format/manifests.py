"""What an operator declares of a model, as it is stored."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from .._support.decoding import decode
from .records import check_format

MAX_SPLITS = 32

MinReady = Annotated[int, Meta(ge=0, le=1_000_000, description="Routable workers of each role. A group counts as one.")]


class Split(Struct, frozen=True):
    """A part of a model's traffic, for the workers that all of the conditions match."""

    where: Annotated[tuple[str, ...], Meta(min_length=1, description="Conditions, as for --where.")]
    percent: Annotated[float, Meta(ge=0, le=100)]


Splits = Annotated[tuple[Split, ...], Meta(max_length=MAX_SPLITS)]


class Declaration(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: int
    min_ready: MinReady = 1
    splits: Splits = ()


_declarations = msgspec.json.Decoder(Declaration)


def read_declaration(value: bytes) -> Declaration:
    declaration = decode(_declarations, value)
    check_format(declaration.format)
    return declaration
