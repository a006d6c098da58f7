"""Asking an engine over HTTP."""

import errno
import ssl
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urljoin, urlsplit

import anyio
import h11
import msgspec
from msgspec import Struct

from ..._support.addresses import host_and_port, socket_address
from ..._support.decoding import UNREADABLE
from ...errors import InvalidInput
from ..lifecycle import Signal
from .http1 import CannotConnect, exchange
from .metrics import Metrics

S = TypeVar("S", bound=Struct)

NO_SUCH_ROUTE = 404, 405, 501
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 5
_ON_PROBE_URL = "/health", "/health_generate", "/ready", "/v1/health/ready", "/metrics", "/metrics/"


class NotReady(Exception):
    """An engine's answer, or the lack of one, says that it can't serve."""

    def __init__(self, signal: Signal, reason: str) -> None:
        super().__init__(reason)
        self.signal = signal


def unreachable(error: BaseException, host: str, port: int) -> NotReady:
    """Refused is dead. Any other failure could be the network's."""
    causes = [error.__cause__ or error]
    while isinstance(group := causes[0], BaseExceptionGroup):
        causes = list(group.exceptions)
    address = host_and_port(host, port)
    if any(getattr(cause, "errno", None) == errno.ECONNREFUSED for cause in (error, *causes)):
        return NotReady("dead", f"nothing listens on {address}")
    return NotReady("failing", f"{address} can't be reached: {causes[0]}")


class Reply(NamedTuple):
    path: str
    status: int
    body: bytes

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def require_ok(self, unavailable: Signal = "failing") -> "Reply":
        """Reasons are published, so they never quote a body, which could repeat a key."""
        if self.status in (401, 403):
            raise NotReady("failing", f"{self.path} answered {self.status}; check ROLLBOOK_ENGINE_API_KEY")
        if self.status in _REDIRECTS:
            raise NotReady("failing", f"{self.path} redirects to another server, or without end")
        if not self.ok:
            raise NotReady(unavailable if self.status == 503 else "failing", f"{self.path} answered {self.status}")
        return self

    @property
    def json(self) -> Any:
        """None if it is not JSON."""
        with suppress(*UNREADABLE):
            return msgspec.json.decode(self.body)
        return None


def usable(document: object, record: type[S]) -> S:
    """The fields that have the expected type. The others keep their defaults, so one odd field costs no other."""
    fields = {}
    for field in msgspec.structs.fields(record) if isinstance(document, dict) else ():
        with suppress(KeyError, msgspec.ValidationError):
            fields[field.name] = msgspec.convert(document[field.encode_name], field.type)  # type: ignore[index]
    return record(**fields)


class Client:
    """Every failure to get an answer is raised as `NotReady`. Each answer has `patience` seconds of its own."""

    def __init__(
        self, url: str, probe_url: str, key: dict[str, str], tls: ssl.SSLContext | None, patience: float
    ) -> None:
        self.patience = patience
        self.server = ""
        """The last `Server` header at the engine's own address."""
        self.url, self._probe_url, self._key, self._tls = url, probe_url or url, key, tls
        self._absent: set[str] = set()

    def forget_routes(self) -> None:
        self._absent.clear()

    async def get(self, path: str, *, is_health: bool = False) -> Reply:
        with anyio.move_on_after(self.patience):
            return await self.send("GET", path, is_health=is_health)
        hint = "; does it speak TLS?" if self.url.startswith("https") and not self.server else ""
        raise NotReady("hung", f"it has not answered {path.partition('?')[0]} for {self.patience:g} s{hint}")

    async def offered(self, *paths: str) -> Reply | None:
        """The answer of the first route that this engine has. One that it lacks is not asked for again."""
        for path in paths:
            if path not in self._absent:
                if (reply := await self.get(path)).status not in NO_SUCH_ROUTE:
                    return reply
                self._absent.add(path)
        return None

    async def optional(self, *paths: str) -> Reply | None:
        """For a fact that we can do without: any failure is None."""
        with anyio.move_on_after(self.patience / 2), suppress(NotReady):
            if (reply := await self.offered(*paths)) and reply.ok:
                return reply
        return None

    async def tells(self, record: type[S], *paths: str) -> S | None:
        reply = await self.optional(*paths)
        return usable(document, record) if reply and isinstance(document := reply.json, dict) else None

    async def metrics(self, *prefixes: str) -> Metrics | None:
        reply = await self.optional("/metrics")
        return Metrics(reply.body, prefixes) if reply else None

    async def send(
        self,
        method: str,
        path: str,
        json: object = None,
        headers: dict[str, str] | None = None,
        is_health: bool = False,
    ) -> Reply:
        """Waits without end. Follows redirects within the engine only, so that its key goes nowhere else."""
        route = path.partition("?")[0]
        base = self._probe_url if is_health or route in _ON_PROBE_URL else self.url
        exposed = self.url.startswith("https") and not base.startswith("https")
        url, headers = base + path, (headers or {}) | ({} if exposed else self._key)
        if json is not None:
            headers["Content-Type"] = "application/json"
        body = b"" if json is None else msgspec.json.encode(json)
        try:
            for _ in range(_MOST_REDIRECTS):
                response = await exchange(method, url, headers, body, self._tls)
                url = urljoin(url, response.headers.get("location", ""))
                if response.status not in _REDIRECTS or _origin(url) != _origin(base):
                    break
        except ssl.SSLCertVerificationError as error:
            why = error.verify_message
            raise NotReady("failing", f"its certificate is not trusted ({why}); see --ca-file") from None
        except CannotConnect as error:
            raise unreachable(error.__cause__ or error, *socket_address(base)) from None
        except ssl.SSLError as error:
            raise unreachable(error, *socket_address(base)) from None
        except InvalidInput as error:
            raise NotReady("failing", str(error)) from None
        except (h11.ProtocolError, anyio.BrokenResourceError, anyio.EndOfStream, OSError, ValueError) as error:
            hint = "; does it want https?" if base.startswith("http:") and not self.server else ""
            raise NotReady("failing", f"it gave no HTTP answer ({type(error).__name__}){hint}") from None
        if base == self.url:
            self.server = response.headers.get("server", "unnamed")
        return Reply(route, response.status, response.body)


def _origin(url: str) -> object:
    return urlsplit(url).scheme, socket_address(url)
