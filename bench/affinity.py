"""Affinity against round robin, on two vLLMs"""

import json
import subprocess
import sys

from tests.engines.installs import install_all, isolated
from tests.rig.programs import ROOT

from .report import show


async def run():
    install_all(["vllm-0.36.0"])
    command = isolated(sys.executable, "-m", "bench.subjects.affinity_vllm")
    measured = json.loads(subprocess.check_output(command, cwd=ROOT))
    for name, title, unit in (
        ("hits", "Prompt tokens found in the prefix cache", "%"),
        ("median", "Time to the first token, median", "ms"),
        ("mean", "Time to the first token, mean", "ms"),
    ):
        show(title, measured["affinity"][name], unit, round_robin=measured["round robin"][name])
