"""Telling the records that may be those of a worker whom a person names, without parsing any."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from rollbook.discovery.etcd import etcd_pb2 as pb

from ..fleet.lookup import OWN_HOST

_LOCAL = "localhost", *OWN_HOST


class Search:
    """For the workers that a `WorkerPattern` of the same text fits. It may find too many, and never too few."""

    def __init__(self, text: str) -> None:
        text = text.strip().lower()
        host = _host_of(text)
        self.is_possible = bool(host) and text.isascii() and not text.startswith("v1/")  # Or a bad record's key.
        self.is_for_id = bool(re.fullmatch("[0-9a-f]+", text))
        # Four digits or more may be the start of a long id.
        self._id = re.compile(f"/{text}{'[0-9a-f]*' * (len(text) >= 4)}(/|$)".encode()) if self.is_for_id else None
        hosts = [each.encode(errors="replace") for each in (_LOCAL if host in _LOCAL else [host])]
        # JSON may spell any letter with an escape.
        self._clues = *hosts, b"\\"
        self._host = re.compile(rb'["/\[@](%b)(?![\w-])|\\[unrt]' % b"|".join(map(re.escape, hosts)))

    def finds_key(self, kv: pb.KeyValue) -> bool:
        return bool(self._id and self._id.search(kv.key))

    def finds(self, kv: pb.KeyValue) -> bool:
        value = kv.value.lower()
        for clue in self._clues:  # They are several times as quick as the expression.
            if clue in value and self._host.search(value):
                return True
        return self.finds_key(kv)


def _host_of(text: str) -> str:
    with suppress(ValueError):
        return (urlsplit(text if "://" in text else f"//{text}").hostname or "").rstrip(".")
    return ""
