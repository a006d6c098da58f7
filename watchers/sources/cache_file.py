"""One view in a file: a line of JSON that says what it is, and then its entries. All of this blocks."""

import errno
import hashlib
import os
import stat
import time
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Raw, Struct

from rollbook.discovery._support.decoding import UNREADABLE

from ..fleet.entries import KINDS, Entry
from ..fleet.snapshot import Snapshot

_FORMAT = 1
# Few enough that a thread which encodes or decodes them holds up no event loop.
_ENTRIES_PER_BATCH = 250
_LOCK_TIMEOUT = 2.0
_LONGEST_HEADER = 1 << 20
# How far a clock may have been set back.
_CLOCK_SLACK = 60.0

_batches = msgspec.msgpack.Decoder(list[tuple[str, Raw]])
_sections: dict[str, Any] = {section: msgspec.msgpack.Decoder(list[kind]) for kind, section in KINDS.items()}  # type: ignore[valid-type]


class Unusable(Exception):
    """Why a file is ignored."""


class Header(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    origin: str
    revision: int
    applied_revision: int
    confirmed_at: float
    written_at: float = 0
    format: int = _FORMAT
    checksum: int = 0

    def seal(self, body: bytes) -> int:
        return zlib.crc32(body, zlib.crc32(msgspec.json.encode(msgspec.structs.replace(self, checksum=0))))

    def supersedes(self, stored: "Header") -> bool:
        """A view that etcd has confirmed since the file was written is the truth, even of a new history."""
        if self.confirmed_at > stored.written_at or stored.written_at > time.time() + _CLOCK_SLACK:
            return True
        is_recent = self.confirmed_at > stored.confirmed_at - _CLOCK_SLACK
        return is_recent and self.applied_revision > stored.applied_revision


class CacheFile:
    """The file of one `origin`: a source, a key prefix, a scope and a selector.

    Any number of processes can use it. A reader sees a whole view, and a writer never replaces a newer one.
    """

    def __init__(self, folder: Path, origin: str) -> None:
        self.origin = origin
        digest = hashlib.sha256(f"{os.getuid()} {origin}".encode(errors="surrogatepass")).hexdigest()
        self.path = folder / f"{digest[:32]}.view"

    def read(self, max_age: float) -> tuple[Header, dict[str, Entry]]:
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_uid != os.getuid() and self.path.parent.stat().st_mode & stat.S_IWOTH:
                    raise Unusable("another user has put it there")
                header, body = self._read_whole(file)
            if (age := time.time() - min(header.confirmed_at, status.st_mtime)) > max_age:
                raise Unusable(f"it is {age:,.0f} s old, and ROLLBOOK_CACHE_MAX_AGE is {max_age:,g}")
            if age < -_CLOCK_SLACK:
                raise Unusable("it is from the future, so its age is unknown")
            batches = (_sections[section].decode(batch) for section, batch in _batches.decode(body))
            return header, {entry.name: entry for batch in batches for entry in batch}
        except FileNotFoundError:
            raise Unusable("there is none for this source, prefix, scope and selector") from None
        except OSError as error:
            raise Unusable(str(error.strerror)) from None
        except (msgspec.DecodeError, KeyError):
            raise Unusable("another version of rollbook wrote it") from None

    def write(self, header: Header, snapshot: Snapshot) -> bool:
        """False if the file has a view that is as new. Raises `OSError`."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(self.path.with_suffix(".lock"), "ab", opener=_privately) as lock:
            _take(lock)
            if not self._is_behind(header):
                return False
            body = msgspec.msgpack.encode(list(_encoded(snapshot)))
            header = msgspec.structs.replace(header, written_at=time.time())
            draft = self.path.with_suffix(".draft")  # One name, so that killed writers leave no pile.
            with open(draft, "wb", opener=_privately) as file:
                file.write(msgspec.json.encode(msgspec.structs.replace(header, checksum=header.seal(body))) + b"\n")
                file.write(body)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        return True

    def _is_behind(self, header: Header) -> bool:
        try:
            with self.path.open("rb") as file:
                return header.supersedes(self._read_header(file))
        except (FileNotFoundError, Unusable):
            return True

    def _read_header(self, file: BinaryIO) -> Header:
        try:
            header = msgspec.json.decode(file.readline(_LONGEST_HEADER), type=Header)
        except UNREADABLE:
            raise Unusable("it is damaged") from None
        if header.format != _FORMAT:
            raise Unusable("another version of rollbook wrote it")
        if header.origin != self.origin:
            raise Unusable("it is of another source, prefix, scope or selector")
        return header

    def _read_whole(self, file: BinaryIO) -> tuple[Header, bytes]:
        header, body = self._read_header(file), file.read()
        if header.seal(body) != header.checksum:
            raise Unusable("it is damaged")
        return header, body


def _encoded(snapshot: Snapshot) -> Iterator[tuple[str, Raw]]:
    for section, entries in snapshot._sections().items():
        remaining = iter(entries._trie.values())
        while batch := list(islice(remaining, _ENTRIES_PER_BATCH)):
            yield section, Raw(msgspec.msgpack.encode(batch))


def _take(lock: BinaryIO) -> None:
    """Not for ever: its holder may be frozen, and a thread that waits would keep this process from ending."""
    import fcntl  # Only here, so that a system without it can do all else.

    deadline = time.monotonic() + _LOCK_TIMEOUT
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "another process holds its lock") from None
            time.sleep(0.02)


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
