"""Any OpenAI-compatible server, and the interface that the other engines refine."""

from dataclasses import dataclass, field

from msgspec import Struct

from ..config import Fields
from .client import Client, NotReady


class Row(Struct):
    id: str
    owned_by: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    aliases: list[str] = []


class _Rows(Struct):
    data: list[Row]


@dataclass
class Facts:
    """What an engine tells of itself."""

    card: Fields = field(default_factory=dict)
    adapters: list[str] = field(default_factory=list)
    process: object = None
    """Anything that is different after a restart."""
    steps: float | None = None
    """A counter that only a restart makes fall."""
    activity: object = None
    """Figures that move whenever the engine works, where its own check wouldn't show a hang."""
    running: int = 0
    counts_requests: bool = False
    asleep: str = ""
    """Why it takes no requests for now."""


class Engine:
    """Made anew whenever the engine has been away."""

    def __init__(self, client: Client) -> None:
        self.client = client

    async def check(self) -> str:
        """Why it is asleep, or nothing. Raises `NotReady` if it is unwell. Must not wake it."""
        if (health := await self.client.get("/health")).status != 404:
            health.require_ok()
        return ""

    async def facts(self) -> Facts:
        """Must not wake a sleeping engine either."""
        rows = await self.models()
        first, *others = [row for row in rows if not row.parent] or rows
        card: Fields = {"display_name": first.id, "runtime_config": {}}
        card["aliases"] = sorted({*first.aliases, *(row.id for row in others)} - {first.id})
        set_context_length(card, first.max_model_len)
        return Facts(card, [row.id for row in rows if row.parent and row is not first])

    async def in_flight(self) -> int | None:
        """Requests that run or wait, or None if it doesn't tell. Asked only while draining."""
        return None

    async def models(self) -> list[Row]:
        rows = (await self.client.get("/v1/models")).require_ok(unavailable="loading").parse(_Rows).data
        if not rows:
            raise NotReady("loading", "/v1/models lists no model")
        return rows


def set_context_length(card: Fields, length: int | None) -> None:
    if length:
        card["context_length"] = card["runtime_config"]["context_length"] = length
