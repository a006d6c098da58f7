import argparse
import logging
import os
from importlib import import_module

import anyio

from . import report

_NAMES = """
watch cache shapes load groups interfaces outputs page events relay routing affinity ranks
sidecar consul xds control drain recovery capacity
"""
SUITES = _NAMES.split()

parser = argparse.ArgumentParser(prog="python -m bench")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=" ".join(SUITES))
chosen = parser.parse_args().suites or SUITES
if unknown := set(chosen) - set(SUITES):
    parser.error(f"there is no suite {min(unknown)!r}")
logging.disable(logging.WARNING)
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
for suite in chosen:
    module = import_module(f"bench.{suite}")
    report.heading(module.__doc__.splitlines()[0])
    anyio.run(module.run)
print(f"\nGoals missed: {len(report.missed)}", *report.missed, sep="\n  ")
raise SystemExit(bool(report.missed))
