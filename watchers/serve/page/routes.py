"""The page's files, and the one path that it polls."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files

import anyio
from aiohttp import web
from anyio import to_thread

from rollbook.discovery.registrar.worker_keys import keyspace

from ...control.frontends import Listed, roll_calls
from ...fleet.entries import Verdict
from ...outputs.snapshot_json import encode
from ..hub import Hub
from .filtering import filter_text
from .survey import Survey
from .view import Asked, Known, view_document

VIEW_PATH = "/page/view"

_BETWEEN_READS = 0.9
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def page_routes(hub: Hub) -> dict[str, Callable[[web.Request], Awaitable[web.StreamResponse]]]:
    names = [each.name for each in files(__package__).iterdir() if each.name.endswith((".css", ".js"))]
    paths = {"/": "index.html"} | {f"/page/{name}": name for name in names}
    return {path: partial(_file, name) for path, name in paths.items()} | {VIEW_PATH: _Views(hub).answer}


async def _file(name: str, _: web.Request) -> web.Response:
    body = (files(__package__) / name).read_bytes()
    return web.Response(body=body, content_type=_TYPES[name.rpartition(".")[2]], charset="utf-8")


class _Views:
    """Answers pages one at a time and in a thread, so that they never crowd out the routers' updates."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._turn = anyio.Lock()
        self._survey: Survey | None = None
        self._frontends: list[Listed] | None = None
        self._frontends_due = 0.0

    async def answer(self, request: web.Request) -> web.Response:
        query, view = request.query, self._hub.mirror.view
        limits = {
            name.removeprefix("rows."): int(value)
            for name, value in query.items()
            if name.startswith("rows.") and value.isdecimal() and len(value) < 10
        }
        asked = Asked(filter_text(query.items()), query.get("worker", ""), limits)
        async with self._turn:
            frontends = await self._listed()
            known = Known(await self._surveyed(), self._hub.history, frontends, self._roll_call)
            document = await to_thread.run_sync(view_document, known, asked)
        now, current = time.time(), view.current
        document |= {"status": current.status, "error": current.error}
        document |= {"now": now, "confirmed": now - view.upstream.unconfirmed_for}
        return web.Response(body=encode(document), content_type="application/json")

    async def _surveyed(self) -> Survey:
        snapshot, history = self._hub.mirror.view.current, self._hub.history
        if not (self._survey and self._survey.will_do_for(snapshot, history.events.end)):
            self._survey = await to_thread.run_sync(Survey, snapshot, history, history.events.query(), self._survey)
        return self._survey

    async def _listed(self) -> list[Listed] | None:
        """They are not in the server's watch, so each look is a read of etcd."""
        if time.monotonic() >= self._frontends_due:
            self._frontends = await self._hub.frontends()
            self._frontends_due = time.monotonic() + _BETWEEN_READS
        return self._frontends

    def _roll_call(self, verdict: Verdict) -> int:
        calls = roll_calls(keyspace(self._hub.etcd), verdict)
        return max((self._hub.mirror.written_at(key) for key, _ in calls), default=0)
