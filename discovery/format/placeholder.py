"""What stands under the instance key of a cordoned worker that rollbook did not register, such as Dynamo's.

No reader takes it for an instance. Keeping the key in place keeps it on the worker's lease, which we may have no
permission to put a key on. And if the worker withdraws, it deletes the placeholder, which tells us so.
"""

from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from .._support.decoding import decode
from ..errors import InvalidInput


class _Placeholder(Struct):
    type: Literal["Cordoned"]
    instance: str


_placeholders = msgspec.json.Decoder(_Placeholder)


def placeholder_for(instance: bytes) -> bytes:
    return msgspec.json.encode(_Placeholder("Cordoned", instance.decode(errors="replace")))


def parked_instance(value: bytes) -> bytes | None:
    """The instance record inside a placeholder. None for any other value."""
    with suppress(InvalidInput):
        return decode(_placeholders, value).instance.encode()
    return None


def twin_key(instance_key: bytes) -> bytes:
    """Another key that Dynamo reads as the same instance's.

    Its running watchers skip a put that they can't read, and drop an instance only on a delete. Deleting this
    key makes them drop it while the real key stays.
    """
    folder, _, hex_id = instance_key.rpartition(b"/")
    return folder + b"/+" + hex_id
