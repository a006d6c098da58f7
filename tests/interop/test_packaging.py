import subprocess
import sys

import pytest

from tests.rig.processes import Process, finish
from tests.rig.programs import BIN, build_wheel, copy_source

pytestmark = pytest.mark.interop


def git_url(folder):
    source = copy_source(folder / "source")
    for arguments in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *arguments.split()], cwd=source, check=True)
    return f"git+file://{source}"


@pytest.mark.parametrize("origin", [lambda folder: f"file://{build_wheel(folder)}", git_url], ids=["wheel", "git"])
async def test_the_demo_runs_when_installed_elsewhere(tmp_path, origin):
    python = tmp_path / "venv/bin/python"
    subprocess.run([BIN / "uv", "venv", "-q", "-p", sys.executable, tmp_path / "venv"], check=True)
    subprocess.run(
        [BIN / "uv", "pip", "install", "-q", "-p", python, f"rollbook[local] @ {origin(tmp_path)}"], check=True
    )
    (tmp_path / "discovery.py").write_text("raise SystemExit('an application shadowed rollbook')")
    assert "1 routable" in (await finish(Process(python.with_name("rollbook"), "demo", cwd=tmp_path))).out
    (package,) = tmp_path.glob("venv/lib/*/site-packages/rollbook")
    assert sorted(each.name for each in package.iterdir()) == ["cli", "discovery", "v1", "watchers"]
    assert (package / "v1/discovery.proto").exists()
    assert (package / "watchers/serve/page/main.js").exists() and (package / "watchers/py.typed").exists()
