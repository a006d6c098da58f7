"""A real Ollama, with models of random weights."""

import pytest

from rollbook.watchers import watch
from rollbook.watchers.fleet.entries import state_of
from tests.rig.llama import write_tiny_model
from tests.rig.ports import free_port
from tests.rig.processes import Process, finish, run
from tests.rig.programs import conda
from tests.rig.sidecars import sidecar
from tests.rig.waiting import becomes, until

pytestmark = pytest.mark.engines


async def test_each_model_is_a_worker_and_the_url_covers_them_all(cluster, etcd, tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    env = {"OLLAMA_HOST": url, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    with Process(conda("ollama"), "serve", env=env):
        async with watch(etcd) as fleet, sidecar(etcd, url, probe_interval=0.2):
            await becomes(fleet, "starting", lambda each: "lists no model" in each.reason)
            known = {}
            for count, name in enumerate(("chat", "embed", "third"), 1):  # It lists the newest first.
                weights = write_tiny_model(tmp_path / f"{name}.gguf", embeds=name == "embed")
                (tmp_path / "Modelfile").write_text(f"FROM {weights}\n")
                await finish(Process(conda("ollama"), "create", name, env=env, cwd=tmp_path))
                found = await until(fleet, lambda s, count=count: len(s.workers) == count and not s.excluded)
                now = {each.name: (each.model, each.aliases, each.card.model_type) for each in found.workers.values()}
                assert now.items() > known.items()
                known = now
            assert sorted(known.values()) == [
                ("chat:latest", ("chat",), "Chat | Completions"),
                ("embed:latest", ("embed",), "Embedding"),
                ("third:latest", ("third",), "Chat | Completions"),
            ]
            await run("cordon", url, "--yes", etcd=cluster.endpoints)
            await until(fleet, lambda s: [state_of(each) for each in s.verdicts()] == ["cordoned"] * 3)
