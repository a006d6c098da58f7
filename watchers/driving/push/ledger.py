"""The workers that were added to a router which keeps no labels."""

import hashlib
import os
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

import msgspec

from rollbook.discovery._support.files import read_text
from rollbook.discovery.errors import InvalidInput

from ...outputs.file import replace_file


class Ledger:
    """A URL is entered before it is added, so that a process that dies in between still knows it as its own."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self.urls = msgspec.json.decode(read_text(path), type=frozenset[str]) if path.exists() else frozenset()
        except (InvalidInput, OSError, msgspec.DecodeError) as error:
            raise InvalidInput(f"{path} should list the workers that were added, and can't be read: {error}") from None

    def set(self, urls: Set[str]) -> None:
        if urls != self.urls:
            with suppress(OSError):  # Writing the file tells why.
                self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._path, msgspec.json.encode(sorted(urls)))
            self.urls = frozenset(urls)


def default_ledger(router: str, owner: str) -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path(os.path.expanduser("~")) / ".local/state")
    return folder / "rollbook" / f"push-{hashlib.sha256(ascii((router, owner)).encode()).hexdigest()[:16]}.json"
