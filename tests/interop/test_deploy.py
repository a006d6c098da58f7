"""deploy/, compose.yaml and the snippets of docs/deploy.md: checked by their own tools, and run as plain processes."""

import configparser
import json
import os
import re
import shlex
import shutil
import signal
import socket
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import aiohttp
import anyio
import pytest
import yaml

from rollbook.watchers import watch
from tests.rig.certificates import Authority
from tests.rig.isolation import on_loopback_only
from tests.rig.kubernetes import TOOLS, as_process, kubernetes, passes
from tests.rig.llama import Llama, chat
from tests.rig.processes import Process, finish, run
from tests.rig.programs import BIN, ROOT, conda, copy_source
from tests.rig.waiting import becomes, eventually, status_of
from tests.test_docs import blocks

pytestmark = pytest.mark.interop
# These commands listen on every address, at fixed ports.
isolated = on_loopback_only(*(partial(conda, each) for each in ("etcd", "llama-server", *TOOLS)))

CHART, DOCS, TOKEN = ROOT / "deploy/helm/rollbook", ROOT / "docs/deploy.md", "t" * 16
DOCKERFILE = re.findall(r"(?m)^([A-Z]+) (.*)", (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", ""))
ENTRYPOINT, CMD = (json.loads(dict(DOCKERFILE)[each]) for each in ("ENTRYPOINT", "CMD"))
ENGINE_FILE, POD = blocks(DOCS, "yaml")
_, INSTALL, SLURM = blocks(DOCS, "sh")


@pytest.fixture
def on_path(model, tmp_path, monkeypatch):
    """A folder with rollbook, with llama-server under vLLM's name, and with an `srun` that only runs its arguments."""
    llama = shlex.join(map(str, Llama(model, "--metrics", "--port", "8000").command))
    (folder := tmp_path / "bin").mkdir()
    for name, command in {"vllm": llama, "srun": '"$@"', "rollbook": f'{BIN}/rollbook "$@"'}.items():
        (folder / name).touch(0o755)
        (folder / name).write_text(f"#!/bin/sh\nexec {command}\n")
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return folder


async def serves_only_with_the_token(scheme="http"):
    ask = partial(status_of, f"{scheme}://127.0.0.1:7381/metrics", ssl=False)
    return (await ask(), await ask(headers={"Authorization": f"Bearer {TOKEN}"})) == (401, 200)


async def compose_services():
    env = {"ROLLBOOK_TOKEN": TOKEN, "MODEL": "/model.gguf"}
    return (await finish(Process(conda("docker-compose"), "config", "--format=json", env=env))).json["services"]


async def test_the_dockerfiles_steps_install_rollbook(tmp_path):
    source, root = copy_source(tmp_path / "source"), tmp_path / "root"
    (root / "usr/local/bin").mkdir(parents=True)
    for instruction, text in DOCKERFILE:
        text = text.replace(" /", f" {root}/")
        if instruction == "COPY":
            *names, target = text.split()
            Path(target).mkdir(parents=True, exist_ok=True)
            for each in (source / name for name in names):
                shutil.copytree(each, target, dirs_exist_ok=True) if each.is_dir() else shutil.copy(each, target)
        elif instruction == "RUN":
            env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PIP_COMPILE": "0"}
            with Process("sh", "-c", text, env=env, cwd=root) as step:
                assert await step.exits(300) == 0
    refused = await finish(Process(root / "usr/local/bin" / ENTRYPOINT[0], *CMD, cwd=root), status=2)
    assert "needs ROLLBOOK_TOKEN" in refused.err


@on_loopback_only(*(partial(conda, each) for each in ("etcd", "llama-server", "docker-compose")))
async def test_composes_server_and_sidecar(cluster, etcd, on_path):
    services = await compose_services()
    assert sorted(services) == ["engine", "etcd-0", "etcd-1", "etcd-2", "serve", "sidecar"]
    with ExitStack() as stack:
        stack.enter_context(Process("vllm"))
        for service in (services["serve"], services["sidecar"]):
            assert service["build"]["dockerfile"] == "deploy/Dockerfile"
            command = (each.replace("//engine:", "//127.0.0.1:") for each in service["command"] or CMD)
            env = service["environment"] | {"ETCD_ENDPOINTS": cluster.endpoints}
            stack.enter_context(Process(*ENTRYPOINT, *command, env=env))
        await eventually(serves_only_with_the_token)
        await run("wait", "--relay", "127.0.0.1:7380", "--model", "tiny", env={"ROLLBOOK_TOKEN": TOKEN})


def installed_unit(name, folder):
    """A copy that has our own paths, and its `[Service]` section."""
    text = (ROOT / "deploy/systemd" / name).read_text()
    (folder / name).write_text(text.replace("/opt/rollbook/bin", str(BIN)).replace("/etc/rollbook", str(folder)))
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(folder / name)
    return folder / name, unit["Service"]


@pytest.mark.parametrize("name", sorted(os.listdir(ROOT / "deploy/systemd")))
async def test_systemd_finds_nothing_wrong_with_a_unit(tmp_path, name):
    async def complaints():
        return (await finish(Process("systemd-analyze", "verify", path), status=None)).err

    path, _ = installed_unit(name, tmp_path)
    assert await complaints() == ""  # It exits with 0 after most mistakes.
    path.write_text(path.read_text().replace("Restart=", "Restat="))
    assert "Restat" in await complaints()


@isolated
async def test_the_units_commands_start_and_stop(cluster, etcd, on_path, tmp_path):
    (tmp_path / "qwen.yaml").write_text(ENGINE_FILE.replace("/opt/llm/bin", str(on_path)))
    env = {"ETCD_ENDPOINTS": cluster.endpoints, "ROLLBOOK_TOKEN": TOKEN, "NOTIFY_SOCKET": "@systemd"}
    with ExitStack() as stack:
        systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        systemd.bind("\0systemd")
        systemd.settimeout(30)
        services = [
            installed_unit(name, tmp_path)[1] for name in ("rollbook-serve.service", "rollbook-engine@.service")
        ]
        commands = [shlex.split(each["ExecStart"].replace("%i", "qwen")) for each in services]
        started = [stack.enter_context(Process(*each, env=env)) for each in commands]
        with anyio.fail_after(60):
            while b"READY=1" not in await anyio.to_thread.run_sync(systemd.recv, 100):
                pass
        assert await status_of("http://127.0.0.1:8000/health") == 200
        await eventually(serves_only_with_the_token)
        for each in started:
            each.signal(signal.SIGTERM)
            assert await each.exits() == 0
    assert await status_of("http://127.0.0.1:8000/health") is None


@isolated
async def test_the_slurm_script_and_the_pod_launch_an_engine(cluster, etcd, on_path, tmp_path):
    (tmp_path / "job").touch(0o755)
    (tmp_path / "job").write_text(SLURM)
    pod = yaml.safe_load(POD.replace("etcd:2379", cluster.endpoints))
    (container,) = pod["containers"]
    async with watch(etcd) as fleet:
        with as_process(pod, container, ENTRYPOINT, {}, tmp_path) as launched:
            await eventually(partial(passes, container, "readinessProbe"))
            assert await passes(container, "livenessProbe")
            launched.signal(signal.SIGTERM)
            assert await launched.exits() == 0
        await fleet.wait_for(lambda snapshot: not list(snapshot.verdicts()), 30)
        with Process(tmp_path / "job", env={"ETCD_ENDPOINTS": cluster.endpoints}):
            assert (await becomes(fleet, "ready")).model == "tiny"


def every_option(folder, endpoints):
    values = {
        "etcd": {"endpoints": [endpoints]},
        "env": {"ETCD_LEASE_TTL": 5},
        "serve": {"tlsSecret": "tls", "secrets": {"ROLLBOOK_CONTROL_TOKEN": {"name": "rollbook", "key": "control"}}},
        "engine": {
            "enabled": True,
            "env": [{"name": "LLAMA_API_KEY", "value": "hunter2"}],
            "resources": {"limits": {"nvidia.com/gpu": 1}},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "sidecar": {
                "args": ["--taint", "a: b", "--weight", 2],
                "secrets": {"ROLLBOOK_ENGINE_API_KEY": {"name": "engine", "key": "key"}},
            },
        },
    }
    (folder / "values.json").write_text(json.dumps(values))
    return folder / "values.json"


@isolated
async def test_a_real_api_server_takes_the_chart_at_the_restricted_level(cluster, tmp_path):
    async def admitted():
        found = (await kube.shell("kubectl get deployments,services,poddisruptionbudgets -o json")).json["items"]
        ours = [each for each in found if each["metadata"]["name"] != "kubernetes"]
        pods = {each["metadata"]["name"]: each["spec"]["template"] for each in ours if each["kind"] == "Deployment"}
        for pod in pods.values():
            await kube.try_pod(pod["spec"])
        for each in ours:
            selector = each["spec"]["selector"]
            assert selector.get("matchLabels", selector) == pods[each["metadata"]["name"]]["metadata"]["labels"]
        return len(ours)

    async with kubernetes(cluster.endpoints, tmp_path) as kube:
        await kube.enforce("restricted")
        assert (await kube.shell(INSTALL)).err == "" and await admitted() == 3
        upgrade = f"helm upgrade rollbook {CHART} --reuse-values"
        for values in ("--set engine.enabled=true", f"-f {every_option(tmp_path, 'etcd:2379')}"):
            assert (await kube.shell(f"{upgrade} {values}")).err == "" and await admitted() == 5
        assert "violates PodSecurity" in (await kube.try_pod(yaml.safe_load(POD), status=1)).err
        await kube.enforce("baseline")
        await kube.try_pod(yaml.safe_load(POD))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("env.A=b", "set etcd.endpoints"),
        ("serve.replica=3", "replica"),
        ("engine.port=99999", "port"),
        ("env.ETCD_AUTH_PASSWORD=hunter2", "ETCD_AUTH_PASSWORD"),
        ("engine.sidecar.args[0].taint=a", "args"),
        ("serve.secrets.ROLLBOOK_TOKEN=hunter2", "ROLLBOOK_TOKEN"),
        ("serve.secrets.ETCD_PASSWORD.name=a,serve.secrets.ETCD_PASSWORD.key=b", "ETCD_PASSWORD"),
    ],
)
async def test_the_chart_names_a_mistake_in_its_values(values, message):
    assert message in (await finish(Process(conda("helm"), "template", CHART, "--set", values), status=1)).err


async def test_the_chart_keeps_large_numbers_whole(tmp_path):
    engine = {"enabled": True, "command": ["vllm", 1048576], "sidecar": {"args": [2097152]}}
    (path := tmp_path / "v.json").write_text(
        json.dumps({"etcd": {"endpoints": ["e"]}, "env": {"A": 10**7}, "engine": engine})
    )
    rendered = (await finish(Process(conda("helm"), "template", CHART, "-f", path))).out
    assert all(f'"{each}"' in rendered for each in (1048576, 2097152, 10**7))


@isolated
async def test_the_charts_containers_serve_and_drain(cluster, etcd, on_path, tmp_path):
    cert, key = (each.read_text() for each in Authority(tmp_path).issue("serve"))
    secrets = {
        "rollbook": {"token": TOKEN, "control": "c" * 16},
        "tls": {"tls.crt": cert, "tls.key": key},
        "engine": {"key": "hunter2"},
    }
    rendered = await finish(Process(conda("helm"), "template", CHART, "-f", every_option(tmp_path, cluster.endpoints)))
    pods = [
        each["spec"]["template"]["spec"] for each in yaml.safe_load_all(rendered.out) if each["kind"] == "Deployment"
    ]
    async with watch(etcd) as fleet, aiohttp.ClientSession(headers={"Authorization": "Bearer hunter2"}) as session:
        with ExitStack() as stack:
            started = {
                each["name"]: stack.enter_context(as_process(pod, each, ENTRYPOINT, secrets, tmp_path / each["name"]))
                for pod in pods
                for each in (*pod.get("initContainers", ()), *pod["containers"])
            }
            for (container,) in (pod["containers"] for pod in pods):
                await eventually(partial(passes, container, "readinessProbe"))
                assert await passes(container, "livenessProbe")
            assert await serves_only_with_the_token("https") and "read-only" not in started["serve"].out
            worker = await becomes(fleet, "ready")
            assert (worker.taints, worker.weight) == ({"a: b"}, 2)

            endless = await session.post(f"{worker.url}/v1/chat/completions", json=chat(16_000))
            started["rollbook"].signal(signal.SIGTERM)
            await started["rollbook"].says("gets up to 120 s for its requests")
            endless.close()
            assert await started["rollbook"].exits() == 0
