"""The ways to ask whether an engine can serve."""

import ssl
from functools import cache
from typing import Any

import anyio
import grpc
from grpc_health.v1 import health_pb2

from .._support.addresses import host_and_port, socket_address
from .._support.rpc import guarded, open_channel
from .._support.secrets import bearer, secret_from_env, secret_from_file
from ..errors import InvalidInput
from .config import WorkerSpec
from .engines import detect
from .engines.client import Client, NotReady, unreachable
from .engines.engine import Engine, Facts

_BETWEEN_GLANCES = 0.25
# By their `Server` headers. Others, such as gunicorn's default worker, may serve one connection at a time.
_CONCURRENT_SERVERS = "uvicorn", "llama.cpp", "aiohttp", "hypercorn", "granian", "nginx", "envoy"


class Probe:
    """Asks one engine, and never harms it. This one is the probe `none`: the engine is taken to be well."""

    bears_idle_connection = False
    """Whether the engine is known to go on serving while a connection to it stays silent."""

    async def facts(self) -> Facts:
        """Raises `NotReady` unless the engine can serve, and does so within the hang timeout of its last answer."""
        return Facts(caveats=["anything of the engine: it is not probed"])

    async def in_flight(self, was_idle: bool) -> int | None:
        """As `Engine.in_flight`."""
        return None

    async def until_paused(self) -> None:
        """For the time between two probes. It may also return when something else is amiss."""
        await anyio.sleep_forever()

    def forget(self) -> None:
        """The engine has gone, and the next one may be of another kind."""


class TcpProbe(Probe):
    def __init__(self, url: str, patience: float) -> None:
        self._host, self._port = socket_address(url)
        self._patience = patience
        self.bears_idle_connection = url.startswith("tcp://")  # A Dynamo worker.

    async def facts(self) -> Facts:
        with anyio.move_on_after(self._patience):
            return await self._ask()
        raise NotReady("hung", f"it has not answered for {self._patience:g} s")

    async def _ask(self) -> Facts:
        try:
            await (await anyio.connect_tcp(self._host, self._port)).aclose()
        except OSError as error:
            raise unreachable(error, self._host, self._port) from None
        return Facts(caveats=["a hang, a pause or requests in flight: only its port is checked"])


class GrpcProbe(TcpProbe):
    def __init__(self, url: str, patience: float, service: str, ca: str | None) -> None:
        super().__init__(url, patience)
        self.bears_idle_connection = True
        self._request = health_pb2.HealthCheckRequest(service=service)
        self._credentials = grpc.ssl_channel_credentials(ca and ca.encode()) if url.startswith("https") else None  # type: ignore[arg-type]

    async def _ask(self) -> Facts:
        await super()._ask()
        async with open_channel(f"dns:///{host_and_port(self._host, self._port)}", self._credentials) as channel:
            check: Any = channel.unary_unary("/grpc.health.v1.Health/Check")
            try:
                reply = health_pb2.HealthCheckResponse.FromString(
                    await guarded(check(self._request.SerializeToString()))
                )
            except grpc.aio.AioRpcError as error:
                raise NotReady("failing", f"its gRPC health check failed with {error.code().name}") from None
        if reply.status != reply.SERVING:
            raise NotReady("failing", "its gRPC health check says that it is not serving")
        return Facts(caveats=["requests in flight: the gRPC health service doesn't count them"])


class HttpProbe(Probe):
    """The engine's own checks, or a given path in their place."""

    def __init__(self, client: Client, path: str | None, named: bool) -> None:
        self._client, self._path, self._named = client, path, named
        self._engine: Engine | None = None

    @property
    def bears_idle_connection(self) -> bool:  # type: ignore[override]
        return any(name in self._client.server.lower() for name in _CONCURRENT_SERVERS)

    async def facts(self) -> Facts:
        try:
            facts = await self._ask()
            if not (self._named or facts.per_model or facts.cards[0]["display_name"]):
                self.forget()
                raise NotReady("failing", "it has no /v1/models to tell the model's name; give --model")
        except NotReady:
            self._client.forget_routes()
            if self._engine and not self._engine.rows:  # A server that is starting may add its routes later.
                self._engine = None
            raise
        return facts

    async def in_flight(self, was_idle: bool) -> int | None:
        return await self._engine.in_flight(was_idle) if self._engine else None

    async def until_paused(self) -> None:
        while self._engine and self._engine.is_busy_and_can_pause:
            await anyio.sleep(_BETWEEN_GLANCES)
            try:
                if self._engine and await self._engine.glance():
                    return
            except NotReady:
                return
        await anyio.sleep_forever()

    def forget(self) -> None:
        self._engine, self._client.server = None, ""
        self._client.forget_routes()

    async def _ask(self) -> Facts:
        if self._path:
            (await self._client.get(self._path, is_health=True)).require_ok()
        try:
            engine = self._engine = self._engine or await detect(self._client)
        except NotReady:
            if self._path and self._named:
                return Facts()
            raise
        if not self._path:
            return await engine.probe()
        facts = await engine.survey()
        facts.caveats = [f"a hang or a pause that {self._path.partition('?')[0]} doesn't show", *facts.caveats]
        return facts


def probe_for(spec: WorkerSpec, url: str) -> Probe:
    kind, patience = spec.probe_kind, spec.patience
    ca = _read_ca(spec.ca_file) if spec.ca_file else None
    if kind == "none":
        return Probe()
    if kind == "tcp" or kind.startswith("grpc"):
        asked = spec.probe_url or url
        probe = TcpProbe(asked, patience) if kind == "tcp" else GrpcProbe(asked, patience, kind[5:], ca)
        probe.bears_idle_connection &= asked == url
        return probe
    key = (
        secret_from_file(spec.api_key_file, "api_key_file") if spec.api_key_file else secret_from_env(spec.api_key_env)
    )
    client = Client(url, spec.probe_url.rstrip("/"), bearer(key), _trusting(ca) if ca else None, patience)
    return HttpProbe(client, None if kind == "engine" else kind, bool(spec.given_name) or spec.headless)


def _read_ca(path: str) -> str:
    ca = secret_from_file(path, "ca_file")
    try:
        _trusting(ca)
    except (ssl.SSLError, ValueError):
        raise InvalidInput(f"{path} holds no PEM certificate") from None
    return ca


@cache
def _trusting(ca: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=ca.encode("ascii", "ignore").decode())  # Bundles have comments in UTF-8.
    return context
