"""Records as pydantic fields and FastAPI responses."""

import sys
from typing import Annotated

import httpx
import jsonschema
import pytest
from fastapi import Body, FastAPI
from pydantic import BaseModel, ValidationError

from rollbook.discovery import ModelCard
from rollbook.watchers import Snapshot, Worker
from rollbook.watchers.routing import Model, models
from tests.rig.processes import Process, finish
from tests.rig.records import VARIED, joined, name

SNAPSHOT = joined(VARIED)
WORKER = SNAPSHOT.workers[name(2)]


class Report(BaseModel):
    snapshot: Snapshot = SNAPSHOT
    worker: str | Worker | None = WORKER
    card: ModelCard = WORKER.card
    served: list[Model]


def test_records_go_to_json_and_back():
    report = Report(worker=WORKER, snapshot=SNAPSHOT, served=models(SNAPSHOT))
    assert report.worker is WORKER and Report(worker="text", served=[]).model_dump()["worker"] == "text"
    assert Report.model_validate_json(report.model_dump_json()) == report == Report(**report.model_dump())
    jsonschema.validate(report.model_dump(mode="json"), Report.model_json_schema())
    with pytest.raises(ValidationError, match="display_name"):
        Report(card={"display_name": 7})


@pytest.mark.parametrize("record", [SNAPSHOT, WORKER, WORKER.card, *models(SNAPSHOT)])
async def test_a_handler_returns_a_record_with_or_without_declaring_it(record):
    app = FastAPI()

    @app.post("/echo")
    async def echo(body: Annotated[type(record), Body()]) -> type(record):
        return body

    app.get("/bare")(lambda: [record])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
        (bare,) = (await client.get("/bare")).json()
        assert "llama" in str(bare) and f'"{min(bare)}"' in (await client.get("/openapi.json")).text
        assert (await client.post("/echo", json=bare)).json() == bare


async def test_a_client_does_not_import_pydantic():
    code = "import sys, rollbook.watchers.routing; print(any(each.startswith('pydantic') for each in sys.modules))"
    assert (await finish(Process(sys.executable, "-c", code))).out == "False\n"
