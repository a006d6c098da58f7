"""Builds the reference pages, from the docstrings and from `--help`. `make reference` writes them."""

import ast
import inspect
import os
import re
import subprocess
import textwrap
from functools import cache
from importlib import import_module

from rollbook.cli.main import COMMANDS

from .programs import BIN, ROOT

MODULES = "discovery", "watchers", "watchers.routing", "watchers.testing", "watchers.sync", "watchers.ranks"
_NOTE = "`make reference` builds this page from {}."


def api_page():
    parts, told = ["# API reference", _NOTE.format("the docstrings")], {}
    for module in (import_module(f"rollbook.{name}") for name in (*MODULES, "watchers.ranks.sync")):
        parts += f"## {module.__name__}", inspect.getdoc(module)
        for name in module.__all__:
            value = getattr(module, name)
            if not callable(value):
                parts += f"### {name}", f"`{value!r}`"
            elif told.setdefault(value, module) is module:
                parts += f"### {name}", _describe(value)
    return "\n\n".join(parts) + "\n"


def _describe(value):
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    members = _members(node) if isinstance(node, ast.ClassDef) else ()
    lines = [_signature(node), *(textwrap.indent(each, "    ") for each in members)]
    return "\n\n".join(filter(None, (ast.get_docstring(node), "```py\n{}\n```".format("\n".join(lines)))))


def _members(node):
    is_public = False
    for each in node.body:
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef):
            if is_public := each.name in _named_in_the_manual() and "overload" not in map(
                ast.unparse, each.decorator_list
            ):
                yield _signature(each)
                if text := ast.get_docstring(each):
                    yield textwrap.indent(f'"""{text}"""', "    ")
        elif isinstance(each, ast.AnnAssign):
            if is_public := not ast.unparse(each.target).startswith("_"):
                yield ast.unparse(each)
        elif is_public and isinstance(each, ast.Expr):
            yield f'"""{each.value.value}"""'


@cache
def _named_in_the_manual():
    """Other methods are for rollbook's own parts, and may change."""
    pages = (page for page in (ROOT / "docs").rglob("*.md") if page not in PAGES and page.stem != "architecture")
    code = (each for page in pages for each in re.findall(r"(?s)```.*?```|`.*?`", page.read_text()))
    return {name for each in code for name in re.findall(r"(?<=[`.])[a-z]\w*", each)} - {"link", "check"}


def _signature(node):
    if isinstance(node, ast.ClassDef):
        bases = [each for each in map(ast.unparse, node.bases) if each not in ("Struct", "PydanticField")]
        return f"class {node.name}({', '.join(bases)})".removesuffix("()")
    marks = [f"@{each}\n" for each in map(ast.unparse, node.decorator_list) if re.search("property|manager", each)]
    kind = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    line = f"{kind} {node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
    unbroken = re.sub(r"(?<!,) ", "\xa0", line)
    return "".join(marks) + textwrap.fill(unbroken, 110, subsequent_indent=" " * 8).replace("\xa0", " ")


def commands_page():
    parts = ["# Command reference", _NOTE.format("each command's `--help`"), f"```text\n{_help()}```"]
    waiting = [[name] for name in COMMANDS]
    while waiting:
        text = _help(*(words := waiting.pop(0)))
        parts += f"{'#' * (len(words) + 1)} {' '.join(words)}", f"```text\n{text}```"
        waiting[:0] = [[*words, name] for name in re.findall(r"(?m)^  (\w+)", text.partition("\nCommands:\n")[2])]
    return "\n\n".join(parts) + "\n"


def _help(*words):
    return subprocess.check_output([BIN / "rollbook", *words, "--help"], text=True, env=os.environ | {"COLUMNS": "80"})


PAGES = {ROOT / "docs/reference/api.md": api_page, ROOT / "docs/reference/commands.md": commands_page}

if __name__ == "__main__":
    for path, build in PAGES.items():
        path.write_text(build())
