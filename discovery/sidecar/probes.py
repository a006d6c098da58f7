"""The ways to ask whether an engine can serve."""

import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import anyio
import grpc
from grpc_health.v1 import health_pb2

from .._support.addresses import host_and_port
from .._support.rpc import guarded, open_channel
from .._support.secrets import bearer, secret_from_env, secret_from_file
from ..errors import InvalidInput
from .config import WorkerSpec
from .engines import detect
from .engines.client import Client, NotReady
from .engines.openai import Engine, Facts


class Probe:
    """The probe `none`: the engine is taken to be well."""

    async def facts(self) -> Facts:
        """Raises `NotReady` unless the engine can serve."""
        return Facts()

    async def in_flight(self) -> int | None:
        return None

    def forget(self) -> None:
        """The engine has gone, and the next one may be of another kind."""


class TcpProbe(Probe):
    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port

    async def facts(self) -> Facts:
        try:
            await (await anyio.connect_tcp(self._host, self._port)).aclose()
        except OSError as error:
            raise unreachable(error, self._host, self._port) from None
        return Facts()


class GrpcProbe(TcpProbe):
    def __init__(self, host: str, port: int, service: str, secure: bool) -> None:
        super().__init__(host, port)
        self._request = health_pb2.HealthCheckRequest(service=service)
        self._credentials = grpc.ssl_channel_credentials() if secure else None

    async def facts(self) -> Facts:
        await super().facts()
        async with open_channel(host_and_port(self._host, self._port), self._credentials) as channel:
            check: Any = channel.unary_unary("/grpc.health.v1.Health/Check")
            try:
                reply = health_pb2.HealthCheckResponse.FromString(
                    await guarded(check(self._request.SerializeToString()))
                )
            except grpc.aio.AioRpcError as error:
                raise NotReady("failing", f"its gRPC health check failed with {error.code().name}") from None
        if reply.status != reply.SERVING:
            raise NotReady("failing", "its gRPC health check says that it is not serving")
        return Facts()


class HttpProbe(Probe):
    """The engine's own check, or a given path in its place."""

    def __init__(self, client: Client, path: str | None, named: bool) -> None:
        self._client, self._path, self._named = client, path, named
        self._engine: Engine | None = None

    async def facts(self) -> Facts:
        try:
            return await self._ask()
        except aiohttp.ClientConnectorError as error:
            raise unreachable(error.__cause__ or error, error.host, error.port or 0) from None
        except InvalidInput as error:
            raise NotReady("failing", str(error)) from None
        except aiohttp.ClientError as error:
            raise NotReady("failing", f"it gave no HTTP answer ({type(error).__name__})") from None

    async def in_flight(self) -> int | None:
        with suppress(aiohttp.ClientError, InvalidInput, NotReady):
            return await self._engine.in_flight() if self._engine else None
        return None

    def forget(self) -> None:
        self._engine = None

    async def _ask(self) -> Facts:
        if self._path:
            (await self._client.get(self._path)).require_ok()
        try:
            engine = self._engine = self._engine or await detect(self._client)
        except NotReady:
            if self._path and self._named:  # Not an OpenAI server, and it needn't be.
                return Facts()
            raise
        asleep = "" if self._path else await engine.check()
        return replace(await engine.facts(), asleep=asleep)


def unreachable(error: BaseException, host: str, port: int) -> NotReady:
    """Refused is dead. Any other failure could be the network's."""
    causes = [error.__cause__ or error]
    while isinstance(group := causes[0], BaseExceptionGroup):
        causes = list(group.exceptions)
    address = host_and_port(host, port)
    if any(getattr(cause, "errno", None) == errno.ECONNREFUSED for cause in (error, *causes)):
        return NotReady("dead", f"nothing listens on {address}")
    return NotReady("failing", f"{address} can't be reached: {causes[0]}")


def socket_address(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


@asynccontextmanager
async def open_probe(spec: WorkerSpec, url: str) -> AsyncIterator[Probe]:
    kind = spec.probe_kind
    if kind == "none":
        yield Probe()
    elif kind == "tcp":
        yield TcpProbe(*socket_address(url))
    elif kind.startswith("grpc"):
        yield GrpcProbe(*socket_address(url), kind.partition(":")[2], url.startswith("https"))
    else:
        key = (
            secret_from_file(spec.api_key_file, "api_key_file")
            if spec.api_key_file
            else secret_from_env(spec.api_key_env)
        )
        # A kept connection that the engine closes just then would look like a failure.
        connector, patient = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=patient, headers=bearer(key)) as session:
            yield HttpProbe(
                Client(session, url, spec.hang_timeout),
                None if kind == "engine" else kind,
                spec.card_from({}) is not None,
            )
