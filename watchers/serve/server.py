"""Running the server."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from rollbook.discovery._support.addresses import parse_address
from rollbook.discovery._support.http import serving_http
from rollbook.discovery._support.rpc import serving_grpc
from rollbook.discovery._support.services import open_services
from rollbook.discovery._support.tasks import background
from rollbook.discovery.etcd import Settings

from .access import Access
from .admission import Admission
from .grpc_app import GrpcApp
from .http_app import http_app
from .hub import Hub


class Serving(NamedTuple):
    """The addresses that were bound."""

    grpc: str
    http: str | None


@asynccontextmanager
async def serve(
    settings: Settings, grpc: str, http: str | None = None, access: Access | None = None, max_subscribers: int = 10_000
) -> AsyncIterator[Serving]:
    """Answers from the start, whether etcd is there or not. It stores nothing."""
    access = access or Access()
    grpc, http = parse_address(grpc), http and parse_address(http)
    for address in filter(None, (grpc, http)):
        access.check_address(address)
    async with open_services() as services, background() as tasks, AsyncExitStack() as servers:
        hub, admission = Hub(settings, services), Admission(max_subscribers, has_http=bool(http))
        app = GrpcApp(hub, access, admission.grpc)
        tasks.start_soon(app.report_health)
        grpc = await servers.enter_async_context(serving_grpc(app.server, grpc, access.for_grpc()))
        if http:
            site = serving_http(
                http_app(hub, access, admission), http, access.for_http(), admission.http.max_connections
            )
            http = await servers.enter_async_context(site)
        tasks.start_soon(hub.run)
        yield Serving(grpc, http)
