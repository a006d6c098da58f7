"""The list of commands. Only the one that is run is imported, so that `--help` is quick."""

import signal
import sys
from importlib import import_module

import typer

HELP = """Which LLM workers can take a request right now, and what each can do.

Commands find etcd by --etcd or ETCD_ENDPOINTS, and else on localhost. To see it all work: rollbook demo

\b
Exit status: 0 done, 1 failed or timed out, 2 bad input, 3 etcd is unreachable or refused,
4 no such worker, 5 it can't be told, as when a drain has no proof.
"""

COMMANDS = {
    "demo": "Take a short tour, on a private etcd.",
    "dev": "Run a local etcd.",
    "register": "Register an engine, as its sidecar.",
    "ls": "List the workers, and what is not routable.",
    "models": "Show whether each model can serve.",
    "watch": "Follow the fleet as it changes.",
    "wait": "Wait for workers, or for a ready model.",
    "explain": "Show where one worker stands, and why.",
    "apply": "Declare a namespace's models, from a file.",
    "manifests": "Print the declared models as such a file.",
    "taint": "Add, remove or set an operator's taints.",
    "weight": "Set a worker's share of the traffic.",
    "cordon": "Stop new requests to workers.",
    "uncordon": "Let cordoned workers take requests again.",
    "marks": "List or clear cordons, and operators' taints and weights.",
    "drain": "Cordon workers, and prove that they are idle.",
    "restart": "Restart workers in turn, losing no request.",
    "frontends": "List whatever routes, and how far it lags.",
    "broadcast": "Send one HTTP request to every worker.",
    "serve": "Serve the fleet over gRPC and HTTP.",
    "doctor": "Check etcd and its records.",
    "schema": "Print the JSON Schema of a config or card file.",
}


def _show_version(asked: bool) -> None:
    if asked:
        print("rollbook", import_module("importlib.metadata").version("rollbook"))
        raise typer.Exit


def _listed_only() -> None:
    """Stands for a command in the help. It must never pass for one that has run."""
    raise typer.BadParameter("the command must come first")


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # So that Ctrl-C during the imports prints no traceback.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # They would print local variables, secrets among them.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )

    @app.callback(help=HELP)
    def options(
        version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version."),
    ) -> None:
        pass

    # No option before the command takes a value, so the first other word is the command.
    chosen = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        command = getattr(import_module(f".commands.{name}", __package__), name) if name == chosen else _listed_only
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, short_help=summary)(command)
    app(prog_name="rollbook")
