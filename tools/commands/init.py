"""tierctl init"""

import os
import shlex
from typing import Annotated

import typer

from tierctl.errors import UsageError
from tierctl.tiers.drivers.mounts import mounts
from tierctl.tools import options, render
from tierctl.tools.starter import choose_places, starter_policy


def command(
    context: typer.Context,
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="Default: -c, or run.yaml.")] = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the folder's name.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    dry_run: options.DryRun = False,
) -> None:
    """Look at this machine's mounts, and write a commented policy that works on it."""
    path = str(options.parsed("FILE", file or options.named_policy(context) or "run.yaml", options.file_path))
    folder = os.path.dirname(os.path.abspath(path))
    places = choose_places(mounts(), folder)
    text = starter_policy(run, folder, places)
    if dry_run:
        print(text, end="")
        return
    os.makedirs(folder, exist_ok=True)
    try:
        with open(path, "w" if force else "x", encoding="utf-8") as output:
            output.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists already; name another file, or replace it with --force") from None
    if places.shared:
        os.makedirs(os.path.dirname(places.shared), exist_ok=True)
    render.line(f'wrote {path}; read it through, then run "tierctl -c {shlex.quote(path)} check"')
