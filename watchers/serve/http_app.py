"""The HTTP side: feeds, the page, metrics and probes. It only reads."""

import base64
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial

from aiohttp import web

from rollbook.discovery.errors import InvalidInput, RollbookError

from .access import Access, bearer_token, is_loopback
from .admission import Admission
from .feed_routes import feed_routes
from .hub import Hub
from .metrics import metrics_text
from .page import VIEW_PATH, page_routes

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_PROBES = ("/livez", "/readyz")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def http_app(hub: Hub, access: Access, admission: Admission) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in _PROBES:
            return await handler(request)
        _admit(request, access)
        try:
            with nullcontext() if request.path == "/metrics" else admission.http.admitted(request.transport):
                return await handler(request)
        except InvalidInput as error:
            raise web.HTTPBadRequest(text=f"{error}\n") from None
        except RollbookError as error:
            # Proxies keep what they have on a 5xx, and would drop it all on an empty 200.
            raise web.HTTPServiceUnavailable(text=f"{error}\n", headers={"Retry-After": "1"}) from None

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    app = web.Application(middlewares=[guard], client_max_size=1024)
    app.on_response_prepare.append(add_headers)
    routes: dict[str, Handler] = {
        **page_routes(hub),
        **feed_routes(hub),
        "/metrics": partial(_metrics, hub, admission),
        "/livez": _livez,
        "/readyz": partial(_readyz, hub),
    }
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    return app


def _admit(request: web.Request, access: Access) -> None:
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site", "none")
    follows_a_link = request.path == "/" and request.headers.get("Sec-Fetch-Dest") == "document"
    if (origin and origin.partition("://")[2] != request.host) or (
        site not in ("none", "same-origin") and not follows_a_link
    ):
        raise web.HTTPForbidden(text="pages from other origins may not use this server\n")
    # Another site can make its own name resolve to 127.0.0.1, and so become this origin.
    host = request.host if request.host.endswith("]") else request.host.rsplit(":", 1)[0]
    if access.is_open and not is_loopback(host):
        raise web.HTTPForbidden(text="without a token, this server answers only to localhost\n")
    header = request.headers.get("Authorization", "")
    token = bearer_token(header)
    with suppress(ValueError):
        token = token or base64.b64decode(header.partition(" ")[2]).decode().partition(":")[2]
    if not access.may_read(token):
        # A challenge would make a browser ask for the password at each of the page's polls.
        challenge = {} if request.path == VIEW_PATH else {"WWW-Authenticate": 'Basic realm="rollbook"'}
        raise web.HTTPUnauthorized(text="send the token as a bearer token, or as the password\n", headers=challenge)


async def _metrics(hub: Hub, admission: Admission, _: web.Request) -> web.Response:
    return web.Response(
        body=await metrics_text(hub, admission), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    )


async def _livez(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _readyz(hub: Hub, _: web.Request) -> web.Response:
    """Open to anyone, so it doesn't say where etcd is."""
    view = mirror.view if (mirror := hub.synced.value) else None
    return web.Response(text=f"{view.current.status}\n") if view else web.Response(status=503, text="not synced\n")
