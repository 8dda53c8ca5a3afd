"""The entry point of the `tierctl` command: finds the command, and turns its failure into one message."""

import keyword
import logging
import os
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

import tierctl
from tierctl.errors import Error
from tierctl.tiers.util.urls import censored, secrets_in
from tierctl.tools import options, render
from tierctl.tools.exiting import run_to_exit

# In the order of the help. Each has a module in tools/commands with a function `command`.
COMMANDS = (
    "init", "check", "schema", "demo", "ls", "show", "status", "log", "promote", "restore", "archive",
    "prune", "pin", "unpin", "annotate", "rollback", "rm", "verify", "clean", "import", "export",
    "size", "simulate", "bench", "drill", "report",
)  # fmt: skip


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tierctl {tierctl.__version__}")
        raise typer.Exit


def _root(
    policy: options.PolicyFile = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Multi-tier checkpoint storage for PyTorch training.

    A checkpoint is named by "latest", a step, an id or a pin's label.
    Exit status: 0 done, 1 failed, 2 bad usage or policy, 3 no such checkpoint, 75 try later.
    """


def build(names: tuple[str, ...] = COMMANDS) -> Any:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        module = f"{name}_" if keyword.iskeyword(name) else name
        app.command(name)(import_module(f"tierctl.tools.commands.{module}").command)
    group: Any = typer.main.get_command(app)
    for command in group.commands.values():  # So that -c may also follow the command.
        command.params.append(next(option for option in group.params if option.name == "policy"))
    return group


def main() -> None:
    run_to_exit(_run_command)


def _run_command() -> None:
    arguments = sys.argv[1:]
    render.show_warnings(logging.getLogger("tierctl"))
    try:
        # Importing only the command that is named halves the start.
        named = tuple(name for name in COMMANDS if name in arguments)
        build(named or COMMANDS).main(arguments, prog_name="tierctl")
    except Exception as error:
        if os.environ.get("TIERCTL_DEBUG"):
            raise
        render.error(censored(explain(error), (s for word in arguments for s in secrets_in(word))))
        sys.exit(error.exit_status if isinstance(error, Error) else 1)


def explain(error: Exception) -> str:
    if isinstance(error, Error | OSError):
        return str(error)
    return f"unexpected {type(error).__name__}: {error}; TIERCTL_DEBUG=1 shows where"
