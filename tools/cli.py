"""The entry point of `tierctl`: builds the command line, runs a command, and reports its failure."""

import inspect
import keyword
import os
import sys
from importlib import import_module
from itertools import takewhile
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import tierctl
from tierctl.errors import Error
from tierctl.tiers.util.urls import censored, secrets_in
from tierctl.tools import options, render
from tierctl.tools.commands import GROUPS
from tierctl.tools.exiting import run_to_exit

COMMANDS = tuple(name for names in GROUPS.values() for name in names)
_HELP = ["-h", "--help"]


class _GroupedCommands(TyperGroup):
    """The top-level command, whose help lists the commands under the headings of `GROUPS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), self.commands[name].short_help) for name in names])


def _show_version(ctx: typer.Context, requested: bool) -> None:
    if requested and not ctx.resilient_parsing:  # Shell completion sets resilient_parsing.
        print(f"tierctl {tierctl.__version__}")
        raise typer.Exit


def _root(
    policy: options.PolicyFile = None,
    verbose: options.Verbose = 0,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Multi-tier checkpoint storage for PyTorch training.

    Start with "tierctl init", which writes a policy to run.yaml. "tierctl COMMAND --help" shows a
    command's options and examples. Name a checkpoint by "latest", a step, an id or a pin's label.

    Exit status: 0 done, 1 failed, 2 bad usage or policy, 3 no such checkpoint, 75 try again later.
    """


def build(names: tuple[str, ...] = COMMANDS) -> Any:
    """Builds the command line with these commands, and imports only their modules."""
    app = typer.Typer(
        cls=_GroupedCommands,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": _HELP},
    )
    app.callback()(_root)
    for name in names:
        module = f"{name}_" if keyword.iskeyword(name) else name
        function = import_module(f"tierctl.tools.commands.{module}").command
        text, heading, examples = (inspect.getdoc(function) or "").partition("Examples:")
        epilog = f"\b\n{heading}{examples}"  # \b keeps the paragraph from being wrapped.
        app.command(name, help=text, short_help=text.partition("\n")[0], epilog=epilog)(function)
    group: Any = typer.main.get_command(app)
    for command in group.commands.values():  # -c and -v may also follow the command's name.
        command.params += [option for option in group.params if option.name in ("policy", "verbose")]
    return group


def main() -> None:
    run_to_exit(_run_command)


def _run_command() -> None:
    arguments = sys.argv[1:]
    secrets = {secret for word in arguments for secret in secrets_in(word)}
    render.log_to_stderr(secrets)
    try:
        # Importing only the named command halves the startup time. The top-level help needs them all.
        words = set(takewhile(lambda word: word not in _HELP, arguments))
        named = tuple(name for name in COMMANDS if name in words)
        build(named or COMMANDS).main(arguments, prog_name="tierctl")
    except Exception as error:
        if os.environ.get("TIERCTL_DEBUG"):
            raise
        render.error(censored(_describe(error), secrets))
        sys.exit(error.exit_status if isinstance(error, Error) else 1)


def _describe(error: Exception) -> str:
    if isinstance(error, Error | OSError):
        return str(error)
    return f"unexpected {type(error).__name__}: {error}; set TIERCTL_DEBUG=1 to see the traceback"
