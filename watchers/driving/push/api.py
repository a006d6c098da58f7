"""The `/workers` API of sglang-router and vllm-router."""

import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import quote

import aiohttp
import anyio
import msgspec
from msgspec import Struct
from yarl import URL

from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery._support.decoding import decode
from rollbook.discovery._support.http import read_body
from rollbook.discovery._support.secrets import bearer
from rollbook.discovery._support.timing import Timing
from rollbook.discovery.errors import AccessDenied, InvalidInput, RollbookError, Unreachable

T = TypeVar("T")

UNKNOWN_MODEL = "unknown"
UNANSWERED = "it is still waiting; can it reach that engine?"
_OWNER = "rollbook_owner"
_AT_ONCE = 32


class AlreadyListed(RollbookError):
    """Someone else has just added the worker."""


class Addition(NamedTuple):
    url: str
    model_id: str
    worker_type: str
    bootstrap_port: int | None


class _Job(Struct):
    status: str
    message: str | None = None


class RouterWorker(Struct):
    url: str
    id: str = ""
    model_id: str = UNKNOWN_MODEL
    worker_type: str = "regular"
    bootstrap_port: int | None = None
    is_healthy: bool = False
    metadata: dict[str, str] = {}
    job_status: _Job | None = None

    @property
    def owner(self) -> str | None:
        return self.metadata.get(_OWNER)


class _List(Struct):
    workers: list[RouterWorker]
    stats: dict[str, Any]


class _Accepted(Struct):
    worker_id: str


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


class RouterApi:
    """Raises `Unreachable` while the router is away, and `InvalidInput` for a server that is neither router."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, key: str | None, engine_key: str | None, timing: Timing
    ) -> None:
        self.url, self._session, self._timing = url, session, timing
        self.kind: Literal["", "SGLang", "vLLM"] = ""
        self.keeps_details = False
        """It keeps a worker's role and labels. vLLM's does so only with `--enable-igw`."""
        self._headers, self._engine_key = bearer(key), engine_key
        self._was_empty = False
        self._ids: dict[str, str] = {}  # By URL, as SGLang's answered each addition.
        self._adding = anyio.CapacityLimiter(_AT_ONCE)

    async def workers(self) -> dict[str, RouterWorker]:
        """By URL. A router that routes by data-parallel rank lists each as `URL@RANK`, and one stands for all."""
        kind, self.kind = self.kind, ""
        listed = self._read(_List, await self._call("GET", "/workers"))
        has_restarted = not (listed.workers or self._was_empty)
        if has_restarted or not kind:  # Both list alike, but only SGLang's ids must be UUIDs.
            status, _ = await self._call("GET", "/workers/rollbook", allowed=(400, 404))
            kind = "SGLang" if status == 400 else "vLLM"
        self.kind, self._was_empty = kind, not listed.workers
        self.keeps_details = kind == "SGLang" or "by_type" in listed.stats
        return {re.sub(r"/*(@\d+)?$", "", each.url, count=1): each for each in listed.workers}

    async def add(self, worker: Addition, owner: str) -> None:
        """Until the addition has landed, or no longer can.

        SGLang's waits for the engine in the background, and can't be called off. vLLM's ends when we hang up.
        """
        body = worker._asdict() | {"labels": {_OWNER: owner}, "api_key": self._engine_key}
        async with self._adding:
            status, answer = await self._call("POST", "/workers", body, allowed=(400,))
        if status == 400:
            kind = AlreadyListed if b"already exists" in answer else RollbookError
            raise kind(self._quoted(answer))
        if status == 202:
            id = self._ids[worker.url] = self._read(_Accepted, (status, answer)).worker_id
            await self._until_done(id)

    def can_remove(self, url: str, listed: RouterWorker) -> bool:
        """SGLang's removes ranks only by the id that it gives when their URL is added, and doesn't list that."""
        return self.kind != "SGLang" or listed.url == url or url in self._ids

    async def remove(self, url: str, listed: RouterWorker) -> None:
        """Only a later list shows that it is gone."""
        name = url if self.kind == "vLLM" else listed.id if listed.url == url else self._ids[url]
        status, _ = await self._call("DELETE", f"/workers/{quote(name, safe='')}", allowed=(400, 404))
        if status == 404 or listed.url == url:
            self._ids.pop(url, None)

    async def models_at(self, url: str) -> set[str]:
        """What someone else's worker serves; nothing if it doesn't tell. It gets none of our keys."""
        with suppress(aiohttp.ClientError, ValueError), anyio.move_on_after(self._timing.ping_timeout):
            async with self._session.get(f"{url}/v1/models", allow_redirects=False) as response:
                return {each.id for each in self._read(_Models, (response.status, await read_body(response))).data}
        return set()

    async def _until_done(self, id: str) -> None:
        backoff = Backoff(longest=self._timing.longest_backoff)
        while True:
            await backoff.pause()
            with suppress(Unreachable):  # The job goes on, unless the router has restarted.
                answer = await self._call("GET", f"/workers/{quote(id, safe='')}", allowed=(404,))
                if answer[0] == 404 or not (job := self._read(RouterWorker, answer).job_status):
                    return
                if job.status == "failed":
                    raise RollbookError(self._quoted((job.message or "it failed").encode()))

    async def _call(
        self, method: str, path: str, body: object = None, allowed: tuple[int, ...] = ()
    ) -> tuple[int, bytes]:
        url, limit = URL(self.url + path, encoded=True), aiohttp.ClientTimeout(self._timing.call_timeout)
        try:
            async with self._session.request(
                method, url, json=body, headers=self._headers, timeout=limit, allow_redirects=False
            ) as response:
                status, answer = response.status, await read_body(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            if method == "POST" and isinstance(error, TimeoutError):
                raise Unreachable(UNANSWERED) from None
            cause = "in time" if isinstance(error, TimeoutError) else f"({type(error).__name__})"
            raise Unreachable(f"the router at {self.url} doesn't answer {cause}") from None
        if status in (401, 403):
            raise AccessDenied(f"the router at {self.url} answers {status}; give its key in ROLLBOOK_ROUTER_API_KEY")
        if status >= 500 or status in (408, 429):
            raise Unreachable(f"the router at {self.url} answers {status}")
        if status >= 300 and status not in allowed:
            raise InvalidInput(f"{self.url} is no SGLang or vLLM router: {method} {path} gives {status}")
        return status, answer

    def _read(self, kind: type[T], answer: tuple[int, bytes]) -> T:
        try:
            return decode(msgspec.json.Decoder(kind), answer[1])
        except InvalidInput as error:
            raise InvalidInput(f"{self.url} is no SGLang or vLLM router: {error}") from None

    def _quoted(self, answer: bytes) -> str:
        text = answer.decode(errors="replace")
        return (text.replace(self._engine_key, "…") if self._engine_key else text)[:300]
