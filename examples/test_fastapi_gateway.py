"""Unit tests of the FastAPI gateway, on a fleet in memory: `pytest examples`."""

import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fastapi.testclient import TestClient
from fastapi_gateway import make_app

from rollbook.discovery import ModelCard
from rollbook.watchers.testing import MemoryFleet

CHAT = "/v1/chat/completions"


class Engine(BaseHTTPRequestHandler):
    """Streams the first part of its path. Under /busy it answers 503."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        name = self.path.split("/")[1]
        self.send_response(503 if name == "busy" else 200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(name.encode())


@pytest.fixture
def engine() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_canary_gets_its_share_until_it_is_cordoned(engine: str) -> None:
    fleet = MemoryFleet()
    fleet.declare("llama", splits={"label=version=v2": 20})
    fleet.add("llama", url=f"{engine}/stable")
    canary = fleet.add("llama", url=f"{engine}/canary", labels={"version": "v2"})
    with TestClient(make_app(memory=fleet)) as client:
        answers = Counter(client.post(CHAT, json={"model": "llama"}).text for _ in range(50))
        assert 8 <= answers["canary"] <= 12 and answers["stable"] >= 38
        fleet.cordon(canary)
        assert {client.post(CHAT, json={"model": "llama"}).text for _ in range(10)} == {"stable"}


def test_a_request_is_retried_on_another_worker(engine: str) -> None:
    fleet = MemoryFleet()
    fleet.add("llama", url=f"{engine}/busy")
    good = fleet.add("llama", url=f"{engine}/good")
    with TestClient(make_app(memory=fleet)) as client:
        assert {client.post(CHAT, json={"model": "llama"}).text for _ in range(4)} == {"good"}
        fleet.remove(good)
        assert client.post(CHAT, json={"model": "llama"}).status_code == 502


def test_a_root_path_is_not_passed_on(engine: str) -> None:
    fleet = MemoryFleet()
    fleet.add("llama", url=engine)
    with TestClient(make_app(memory=fleet), root_path="/gateway") as client:
        assert client.post(f"/gateway{CHAT}", json={"model": "llama"}).text == "v1"


def test_every_name_is_listed_and_any_other_is_refused() -> None:
    fleet = MemoryFleet()
    fleet.add(ModelCard(name="llama", aliases=["chat"]), adapters=["sql"])
    fleet.add("loading", state="starting")
    with TestClient(make_app(memory=fleet)) as client:
        assert [each["id"] for each in client.get("/v1/models").json()["data"]] == ["chat", "llama", "sql"]
        assert client.post(CHAT, json={"model": "typo"}).status_code == 404
        assert client.post(CHAT, json={}).status_code == 400
