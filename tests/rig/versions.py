"""Runs the given tests from an installed wheel: on the lowest declared dependencies, and on the newest Python."""

import subprocess
import sys
import tempfile
from pathlib import Path

from rollbook.discovery.etcd.local import conda_program

from .programs import BIN, build_wheel

TEST_TOOLS = "pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "jsonschema"


def run_on(python, resolution, tests):
    with tempfile.TemporaryDirectory() as folder:
        install = [BIN / "uv", "pip", "install", "-q", "--compile-bytecode", "-p", f"{folder}/venv/bin/python"]
        subprocess.run([BIN / "uv", "venv", "-q", "-p", python, f"{folder}/venv"], check=True)
        subprocess.run([*install, f"--resolution={resolution}", "-r", "pyproject.toml"], check=True)
        subprocess.run([*install, build_wheel(folder), *TEST_TOOLS], check=True)
        print(f"{Path(python).name} with the {resolution} dependencies", flush=True)
        subprocess.run([f"{folder}/venv/bin/pytest", "-q", "-n", "4", *tests], check=True)


if __name__ == "__main__":
    run_on(conda_program("python=3.11", "python3.11", print), "lowest-direct", sys.argv[1:])
    run_on(conda_program("python=3.13", "python3.13", print), "highest", sys.argv[1:])
