"""Ollama. It lists every model that it has on disk, and loads one when a request names it."""

from contextlib import suppress

import anyio
from msgspec import Struct

from .client import Client, NotReady, usable
from .engine import Engine, Facts, Row, card_of
from .openai import UNCOUNTED, UNPROVED, required_rows


class _Shown(Struct):
    capabilities: list[str] = []


class Ollama(Engine):
    def __init__(self, client: Client, rows: list[Row]) -> None:
        super().__init__(client, rows)
        self._types: dict[str, str | None] = {}
        self._rows_are_new = False

    async def check(self) -> str:
        self.rows, self._rows_are_new = required_rows(await self.client.get("/v1/models")), True
        return ""

    async def describe(self) -> Facts:
        if not self._rows_are_new:  # A path is probed in place of `check`.
            await self.check()
        self._rows_are_new = False
        self._types = {row.id: self._types[row.id] for row in self.rows if row.id in self._types}
        with anyio.move_on_after(self.client.patience / 2), suppress(NotReady):
            for name in sorted({row.id for row in self.rows} - self._types.keys()):
                shown = usable((await self.client.send("POST", "/api/show", {"model": name})).json, _Shown)
                self._types[name] = "Embedding" if "embedding" in shown.capabilities else None
        cards = [card_of([row, Row(row.id.removesuffix(":latest"))], self._types.get(row.id)) for row in self.rows]
        return Facts(cards, per_model=True, lists_all=True, caveats=[UNCOUNTED, UNPROVED])
