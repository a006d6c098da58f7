"""Secrets come from the environment or from files, never from flags. No error repeats one."""

import os
from pathlib import Path

from ..errors import InvalidInput


def secret_from_file(path: str, setting: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig").rstrip("\n")
    except OSError as error:
        raise InvalidInput(f"the file in {setting} can't be read: {error.strerror}") from None
    except UnicodeError:
        raise InvalidInput(f"the file in {setting} is not UTF-8 text") from None


def secret_from_env(variable: str) -> str | None:
    """The text of `variable`, or of the file that `variable_FILE` names."""
    if path := os.environ.get(f"{variable}_FILE"):
        return secret_from_file(path, f"{variable}_FILE") or None
    return os.environ.get(variable) or None


def pem_from_env(variable: str) -> bytes | None:
    text = secret_from_env(variable)
    if text is not None and "-----BEGIN" not in text:
        raise InvalidInput(f"{variable} must hold PEM text; for a path, set {variable}_FILE")
    return None if text is None else text.encode()


def bearer(token: str | None) -> dict[str, str]:
    """The header that carries a token, for HTTP or gRPC."""
    if token and not (token.isascii() and token.isprintable()):
        raise InvalidInput("a token or API key must be one line of printable ASCII")
    return {"authorization": f"Bearer {token.strip()}"} if token else {}
