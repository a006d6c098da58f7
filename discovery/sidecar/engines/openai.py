"""Any other OpenAI-compatible server: LMDeploy, NIM, llama-swap, text-embeddings-inference and the like."""

from collections import defaultdict

from msgspec import Struct

from ..config import Fields
from .client import Client, NotReady, Reply, usable
from .engine import Engine, Facts, Row, card_of, one_model, rows_in

UNCOUNTED = "requests in flight: this engine doesn't count them"
UNPROVED = "a hang behind an HTTP server that still answers"


class _Health(Struct):
    status: str = ""


class _Info(Struct):
    """text-embeddings-inference has this in place of `/v1/models`."""

    model_id: str = ""
    served_model_name: str = ""
    max_input_length: int | None = None
    model_type: Fields = {}


_INFO_TYPES = {"embedding": "Embedding", "reranker": "Rerank", "classifier": "Classify"}


class OpenAiServer(Engine):
    def __init__(self, client: Client, rows: list[Row]) -> None:
        super().__init__(client, rows)
        self._per_model = bool(rows) and rows[0].owned_by == "llama-swap"
        self._types: list[str | None] = []
        self._check_read_rows = False
        self._has_nims_route = True

    async def check(self) -> str:
        nim = await self.client.offered("/v1/health/ready") if self._has_nims_route else None
        # Any other answer is that of a gateway or a catch-all route.
        self._has_nims_route = bool(nim and (nim.ok or nim.status == 503))
        if nim and self._has_nims_route:
            nim.require_ok()
        health = await self.client.offered("/health")
        if health and usable(health.json, _Health).status == "sleeping":  # LMDeploy
            return "it says that it is asleep"
        self._check_read_rows = not (health and health.require_ok()) and not self._has_nims_route
        if self._check_read_rows:
            if not self.rows:
                raise NotReady("failing", "it has neither /health nor /v1/models; name a check with --probe")
            self.rows = required_rows(await self.client.get("/v1/models"))
        return ""

    async def describe(self) -> Facts:
        if not self.rows:
            return await self._unlisted()
        if not self._check_read_rows:
            await self.refresh_rows()
        models: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            if not row.parent:
                models[row.root or row.id].append(row)  # Names of one model have one root.
        self._per_model |= len(models) > 1
        if self._per_model:
            return Facts(list(map(card_of, models.values())), per_model=True, caveats=[UNCOUNTED, UNPROVED])
        facts = one_model(self.rows, await self._model_type())
        facts.caveats = [UNCOUNTED, UNPROVED]
        return facts

    async def _unlisted(self) -> Facts:
        info = await self.client.tells(_Info, "/info") or _Info()
        model_type = _INFO_TYPES.get(next(iter(info.model_type), "")) or await self._model_type()
        name = info.served_model_name or info.model_id
        card = card_of([Row(name, max_model_len=info.max_input_length)], model_type)
        return Facts([card] if name or not self._facts.cards else self._facts.cards, caveats=[UNCOUNTED, UNPROVED])

    async def _model_type(self) -> str | None:
        self._types = self._types or [await self.type_by_routes()]
        return self._types[0]


def required_rows(reply: Reply) -> list[Row]:
    rows = rows_in(reply.require_ok(unavailable="loading").json)
    if rows is None:
        raise NotReady("failing", "/v1/models gave no list of models")
    if not rows:
        raise NotReady("loading", "/v1/models lists no model")
    return rows
