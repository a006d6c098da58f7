"""The code in the README and the manual runs, and their links lead somewhere."""

import re
import shlex
import sys
from importlib import import_module

import pytest

from rollbook.discovery import register
from rollbook.discovery.sidecar import read_config_file
from rollbook.watchers.control.manifests import read_manifest_file
from tests.rig import reference
from tests.rig.processes import Process, finish, run
from tests.rig.programs import ROOT
from tests.rig.records import CARD, card, registered, write
from tests.rig.serving import served
from tests.rig.standins import Vllm

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

# Lets a block use `await` outside a function, as `python -m asyncio` does.
RUNNER = """
import ast, asyncio, sys
started = eval(compile(sys.argv[1], "block", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
if started:
    asyncio.run(started)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, "python"))
        if "import etcd3" not in code  # An interop test runs that one.
    ],
)
@pytest.mark.slow
async def test_a_python_block_runs(cluster, etcd, code):
    async with Vllm().listening() as engine, served(cluster.endpoints) as serving:
        async with registered(etcd), register(etcd, "default.backend.generate", CARD, url=engine.url):
            env = {"ETCD_ENDPOINTS": cluster.endpoints, "ROLLBOOK_RELAY": serving.grpc}
            assert (await finish(Process(sys.executable, "-c", RUNNER, code, env=env))).err == ""


@pytest.mark.slow
async def test_the_operators_examples_run(cluster, etcd):
    await write(etcd, card(0x6BAA, taints=["dynamo.topology/rack=r7"]))
    async with registered(etcd, 7), registered(etcd, 8):
        for line in blocks(ROOT / "docs/control.md", "sh")[0].splitlines():
            assert (await run(*shlex.split(line)[1:], etcd=cluster.endpoints)).out


def test_the_config_example_is_read(tmp_path):
    (path := tmp_path / "workers.toml").write_text(blocks(ROOT / "docs/sidecar.md", "toml")[0])
    assert [spec.role for spec in read_config_file(path)] == [None, "prefill"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", target.read_text())
            ]


@pytest.mark.slow
@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.stem)
def test_the_reference_is_current(page):
    assert page.read_text() == reference.PAGES[page](), "run `make reference`"


def test_the_manuals_commands_have_the_options_that_it_shows():
    helps = re.findall(r"(?s)Usage: rollbook (\w+)(.*?)```", (ROOT / "docs/reference/commands.md").read_text())
    lines = (line for page in PAGES for code in blocks(page, "sh") for line in code.replace("\\\n", "").splitlines())
    for line in lines:
        if used := re.match(r"rollbook (\w+)(.*?)( -- |#|\||$)", re.sub("'.*?'", "", line)):
            known = {word for name, text in helps if name == used[1] for word in re.findall(r"--[\w-]+", text)}
            assert known and known >= set(re.findall(r"--[\w-]+", used[2])), line


EXPORTS = {
    "discovery": "AccessDenied Closed Credentials Etcd EtcdError InvalidInput Membership ModelCard Parallel"
    " Registration RollbookError RuntimeConfig Superseded UnknownWorker Unreachable connect register",
    "watchers": "Announcement Changes Exclusion Group Manifest Relay Selector Snapshot Unproved Watch Worker"
    " WouldEmpty alarms announce clear_marks connect_relay cordon drain find frontends prune_marks restart"
    " set_weight taint uncordon watch",
    "watchers.sync": "Connection Registration Watch connect connect_relay register watch",
    "watchers.routing": "BroadcastResult HttpError Model NoMatch Outcome Pool QueueFull Selector Ticket UnknownModel"
    " WorkerLost broadcast http_request model_names models pool prompt_prefix select shares",
    "watchers.testing": "MemoryFleet",
    "watchers.ranks": "MAX_PAYLOAD_BYTES Address Channel Message RankLost RankTimeout Ranks join_ranks",
    "watchers.ranks.sync": "Channel Ranks join_ranks",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_the_public_names(name):
    module = import_module(f"rollbook.{name}")
    assert module.__all__ == EXPORTS[name].split() and all(hasattr(module, each) for each in module.__all__)


def test_the_manifest_example_is_read(tmp_path):
    (path := tmp_path / "models.yaml").write_text(blocks(ROOT / "docs/control.md", "yaml")[0])
    assert [model.min_ready for model in read_manifest_file(path).models] == [2, 1]
