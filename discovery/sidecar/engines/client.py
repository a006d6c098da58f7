"""Asking an engine over HTTP."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from ..._support.http import read_body
from ..lifecycle import Signal

T = TypeVar("T")


class NotReady(Exception):
    """An engine's answer says that it can't serve."""

    def __init__(self, signal: Signal, reason: str) -> None:
        super().__init__(reason)
        self.signal = signal


class Reply(NamedTuple):
    path: str
    status: int
    body: bytes

    def require_ok(self, unavailable: Signal = "failing") -> "Reply":
        """Reasons are published, so they never quote a body, which could repeat a key."""
        if self.status in (401, 403):
            raise NotReady("failing", f"{self.path} answered {self.status}; check ROLLBOOK_ENGINE_API_KEY")
        if not 200 <= self.status < 300:
            raise NotReady(unavailable if self.status == 503 else "failing", f"{self.path} answered {self.status}")
        return self

    def parse(self, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.body, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise NotReady("failing", f"{self.path} gave an unexpected answer: {error}") from None


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, patience: float) -> None:
        self.patience = patience
        """How long a whole probe may take."""
        self._session = session
        self._url = url

    async def get(self, *paths: str) -> Reply:
        """The answer of the first path that this version of the engine has."""
        for path in paths:
            async with self._session.get(self._url + path, allow_redirects=False) as response:
                body = await read_body(response)
            if response.status != 404:
                break
        return Reply(path.partition("?")[0], response.status, body)

    async def metrics(self, *prefixes: str) -> list[Sample] | None:
        """The samples whose names start so, or None if the engine has its metrics turned off."""
        reply = await self.get("/metrics")
        if reply.status != 200:
            return None
        # Parsing all of a large page every few seconds would be most of a sidecar's work.
        wanted = [line for line in reply.body.decode(errors="replace").splitlines() if line.startswith(prefixes)]
        try:
            return [each for family in text_string_to_metric_families("\n".join(wanted)) for each in family.samples]
        except (ValueError, IndexError):
            return None


def total(samples: Iterable[Sample], *names: str) -> int:
    return int(sum(sample.value for sample in samples if sample.name in names and 0 <= sample.value < 2**63))
