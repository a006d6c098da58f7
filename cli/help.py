"""The help's own look, the same on every version of typer."""

from collections.abc import Mapping
from typing import Any


def tidy(command: Any) -> None:
    """Show each argument of the command, and of those under it, by its metavar alone."""
    for each in command.params:
        if each.param_type_name == "argument":
            name = each.metavar or each.name.upper()
            each.get_usage_pieces = lambda _, name=name: [name]
            each.get_help_record = lambda _, name=name, text=each.help: (
                name.replace("[", "").replace("]", ""),
                text or "",
            )
    for each in getattr(command, "commands", {}).values():
        tidy(each)


def take_shell(program: Any, shell: str | None) -> None:
    """typer's options for completion guess the shell, and would ignore one that is named after them."""
    for each in program.params:
        if shell and each.name.endswith("_completion"):
            each.callback = lambda context, option, asked, call=each.callback: call(context, option, asked and shell)


def group(program: Any, sections: Mapping[str, Mapping[str, str]]) -> None:
    """List the program's commands under headings. Each section has their summaries by name."""

    def format_commands(_: Any, formatter: Any) -> None:
        longest = max(map(len, program.commands))
        for heading, summaries in sections.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(longest), summary) for name, summary in summaries.items()])

    program.format_commands = format_commands
