"""Keeping a file current."""

import os
from contextlib import suppress
from pathlib import Path

from rollbook.discovery.errors import InvalidInput


def replace_file(path: Path, content: bytes) -> None:
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InvalidInput(f"{path} is not a regular file")
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        with suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise InvalidInput(f"{path} can't be written: {error.strerror}") from None
