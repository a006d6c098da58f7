"""The list of commands. Only the one that is run is imported, so that `--help` is quick."""

import errno
import os
import signal
import sys
from importlib import import_module

import typer

from . import help, streams, values

HELP = """Which LLM workers can take a request right now, and what each can do.

Commands find etcd by --etcd or ETCD_ENDPOINTS, and else on localhost. To see it all work: rollbook demo
"""
STATUSES = """Exit status: 0 done, 1 failed or timed out, 2 bad input, 3 etcd is unreachable or refused,
4 no such worker, 5 it can't be told, as when a drain has no proof.
"""

SECTIONS = {
    "Start": {
        "demo": "Take a short tour, on a private etcd.",
        "dev": "Run a local etcd.",
        "register": "Register an engine, as its sidecar.",
        "schema": "Print the JSON Schema of a config or card file.",
    },
    "Look": {
        "models": "Show whether each model can serve, and if not, why.",
        "ls": "List the workers, and what is not routable.",
        "explain": "Show where one worker stands, and why.",
        "events": "Show what has happened, and when.",
        "watch": "Follow the fleet as it changes.",
        "wait": "Wait for workers, or for a ready model.",
        "frontends": "List whatever routes, and how far it lags.",
        "manifests": "Print the declared models, as a file for apply.",
        "doctor": "Check etcd and its records.",
    },
    "Change": {
        "apply": "Declare a namespace's models, from a file.",
        "cordon": "Stop new requests to workers.",
        "uncordon": "Let cordoned workers take requests again.",
        "drain": "Cordon workers, and prove that they are idle.",
        "restart": "Restart workers in turn, losing no request.",
        "taint": "Add, remove or set an operator's taints.",
        "weight": "Set a worker's share of the traffic.",
        "marks": "List or clear cordons, and operators' taints and weights.",
        "broadcast": "Send one HTTP request to every worker.",
    },
    "Feed routers": {
        "serve": "Serve the fleet over gRPC and HTTP.",
        "bootstrap": "Print what Envoy or gRPC needs to follow serve.",
        "push": "Keep an SGLang or a vLLM router's workers current.",
    },
}
COMMANDS = {name: summary for section in SECTIONS.values() for name, summary in section.items()}


def _show_version(asked: bool) -> None:
    if asked:
        streams.write(f"rollbook {import_module('importlib.metadata').version('rollbook')}\n")
        raise typer.Exit


def _listed_only() -> None:
    """Stands for a command in the help. It must never pass for one that has run."""
    raise typer.BadParameter("the command must come first")


def _words() -> list[str]:
    """The arguments, or those that a shell asks to have completed."""
    if "_ROLLBOOK_COMPLETE" in os.environ:
        return (os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS", "")).split()[1:]
    return sys.argv[1:]


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # So that Ctrl-C during the imports prints no traceback.
    streams.prepare()
    values.convert_plain_ones()
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # They would print local variables, secrets among them.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 80},
    )

    @app.callback(help=HELP, epilog=STATUSES)
    def options(
        version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version."),
    ) -> None:
        pass

    # No option before the command takes a value, so the first other word is the command.
    chosen = next((word for word in _words() if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        command = getattr(import_module(f".commands.{name}", __package__), name) if name == chosen else _listed_only
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, short_help=summary)
        else:
            app.command(name, short_help=summary)(command)
    program = typer.main.get_command(app)
    help.tidy(program)
    help.group(program, SECTIONS)
    help.take_shell(program, chosen)
    try:
        program(prog_name="rollbook")
    except OSError as error:  # The help's own output. A command tells of its own.
        if error.errno != errno.ENOSPC:
            raise
        print(f"rollbook: the output can't be written: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(1)
