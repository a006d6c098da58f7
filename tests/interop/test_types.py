"""mypy and pyright accept the manual's programs and the examples, against the installed package."""

import shutil
import sys
import textwrap

import pytest

from tests.rig.processes import Process
from tests.rig.programs import BIN, ROOT, build_wheel
from tests.test_docs import PAGES, blocks

pytestmark = pytest.mark.interop

INFERRED = """
from typing import assert_type
from rollbook.watchers import Watch, Worker
from rollbook.watchers.routing import Pool, pool

async def awaited(worker: Worker) -> int: return 1
def blocking(worker: Worker) -> str: return ""

async def main(fleet: Watch) -> None:
    async with pool(fleet, awaited) as one, pool(fleet, blocking) as two, pool(fleet, lambda w: awaited(w)) as three:
        assert_type(one, Pool[int])
        assert_type(two, Pool[str])
        assert_type(three, Pool[int])
"""


async def test_both_type_checkers_accept_the_manual_and_the_examples(tmp_path):
    programs = shutil.copytree(ROOT / "examples", tmp_path / "programs")
    (programs / "inferred.py").write_text(INFERRED)
    for page in PAGES:
        for number, code in enumerate(blocks(page, "python")):
            if "import etcd3" not in code:
                program = "async def _() -> None:\n" + textwrap.indent(code, "    ")
                (programs / f"{page.stem}_{number}.py").write_text(program)
    # Neither checker follows an editable install's import hook.
    shutil.unpack_archive(build_wheel(tmp_path), programs, "zip")
    files = sorted(each.name for each in programs.glob("*.py"))
    mypy = BIN / "mypy", "--check-untyped-defs", "--explicit-package-bases", "--follow-imports=silent", *files
    pyright = BIN / "pyright", "--pythonpath", sys.executable, *files
    with (
        Process(*mypy, cwd=programs) as one,
        Process(*pyright, cwd=programs, env={"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}) as other,  # Or it asks PyPI.
    ):
        assert [await one.exits(120), await other.exits(120)] == [0, 0]
