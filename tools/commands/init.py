"""The command `tierctl init`."""

import os
import shlex
from typing import Annotated

import typer

from tierctl.errors import UsageError
from tierctl.tiers.drivers.mounts import mounts
from tierctl.tools import options, render
from tierctl.tools.starter_policy import choose_paths, starter_policy

_CLUSTER = "Whether jobs have several nodes. Default: yes, if this machine mounts a shared file system."


def command(
    ctx: typer.Context,
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="Default: -c, or run.yaml.")] = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the folder's name.")] = None,
    cluster: Annotated[bool | None, typer.Option("--cluster/--no-cluster", help=_CLUSTER)] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    dry_run: options.DryRun = False,
) -> None:
    """Write a commented policy that works on this machine.

    It chooses the tiers from this machine's mounts. For a cluster, the policy saves to replicated memory
    every few minutes. Other commands find ./run.yaml without -c.

    Examples:
      tierctl init
      tierctl init llama.yaml --run llama-7b
    """
    path = options.parsed(
        "FILE", file or options.named_policy(ctx) or options.DEFAULT_POLICY, options.parse_file
    )
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file")
    folder = os.path.dirname(os.path.abspath(path))
    tier_paths = choose_paths(mounts(), folder)
    is_cluster = tier_paths.shared is not None if cluster is None else cluster
    text = starter_policy(run, folder, tier_paths, cluster=is_cluster)
    if dry_run:
        print(text, end="")
        return
    os.makedirs(folder, exist_ok=True)
    try:
        with open(path, "w" if force else "x", encoding="utf-8") as output:
            output.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists already; name another file, or replace it with --force") from None
    if tier_paths.shared:
        os.makedirs(os.path.dirname(tier_paths.shared), exist_ok=True)
    option = "" if str(path) == "run.yaml" else f"-c {shlex.quote(str(path))} "
    render.line(f'wrote {path}; review it, then run "tierctl {option}check"')
