"""Reading JSON that anyone may have written."""

from typing import TypeVar

import msgspec
from msgspec import Raw

from ..errors import InvalidInput

T = TypeVar("T")

UNREADABLE = msgspec.DecodeError, UnicodeError, RecursionError
"""All that msgspec raises for bad input."""

raw_fields = msgspec.json.Decoder(dict[str, Raw])
"""An object's values as they are spelled."""


def decode(decoder: "msgspec.json.Decoder[T]", data: bytes) -> T:
    try:
        return decoder.decode(data)
    except RecursionError:
        raise InvalidInput("the JSON is nested too deeply") from None
    except UNREADABLE as error:
        raise InvalidInput(str(error)[:300]) from None
