"""The start of a prompt, as a key for affinity."""

from collections.abc import Mapping
from typing import Any

import msgspec


def prompt_prefix(body: Mapping[str, Any], length: int = 256) -> bytes | None:
    """For `affinity=`: the first `length` bytes of the prompt in an OpenAI request, or None if it has none.

    Of a chat, only the messages up to the user's first count, so that later turns stay on the same worker.
    """
    prompt = body.get("messages") or body.get("prompt") or body.get("input")
    if not prompt:
        return None
    prefix = b""
    for item in prompt if isinstance(prompt, list) else [prompt]:
        is_message = isinstance(item, dict)
        part = item.get("content") if is_message else item
        try:
            prefix += part[:length].encode() if isinstance(part, str) else msgspec.json.encode(part) + b" "
        except (UnicodeError, RecursionError):  # The engine will say what is wrong with it.
            return None
        if len(prefix) >= length or (is_message and item.get("role") == "user"):
            break
    return prefix[:length]
