"""Starting a command, and starting etcd."""

import os
import platform

import pytest

from rollbook.discovery.etcd.local import start_etcd
from tests.rig.processes import run


@pytest.mark.slow
async def test_a_command_runs_after_two_dashes_and_nothing_else_passes_for_one(cluster):
    assert "0 routable" in (await run("--", "wait", "--min", "0", etcd=cluster.endpoints)).out
    for arguments in (["--"], ["--", "--", "wait"], ["-", "wait"], ["--", "", "wait"]):
        await run(*arguments, etcd=cluster.endpoints, status=2)


@pytest.mark.parametrize(
    "machine, given, passed", [("x86_64", None, None), ("aarch64", None, "arm64"), ("s390x", "s390x", "s390x")]
)
def test_etcd_gets_the_variable_for_its_architecture_and_no_clients(monkeypatch, tmp_path, machine, given, passed):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    env = {"PATH": os.defpath, "ETCD_ENDPOINTS": "a:1"} | ({"ETCD_UNSUPPORTED_ARCH": given} if given else {})
    monkeypatch.setattr(os, "environ", env)
    start_etcd("env", [], tmp_path / "log").wait()
    seen = [line for line in (tmp_path / "log").read_text().split() if line.startswith("ETCD")]
    assert seen == ([f"ETCD_UNSUPPORTED_ARCH={passed}"] if passed else [])
