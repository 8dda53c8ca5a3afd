"""The command `tierctl unpin`."""

from typing import Annotated

import typer

from tierctl.engine.operations.marks import unpin
from tierctl.tools import changes, options


def command(
    ctx: typer.Context,
    label: Annotated[str, typer.Argument(metavar="LABEL", help="The pin's label.")],
    only: Annotated[str | None, typer.Option(metavar="ID", help="Unpin only this checkpoint.")] = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Remove a pin, so that the keep rules apply again.

    If several checkpoints have the label, it unpins them all unless --only names one.

    Examples:
      tierctl unpin v1.0
    """
    with changes.tracking(options.run_of(ctx), dry_run=dry_run, quiet=as_json) as context:
        unpin(context, label, only)
    changes.finish(context, as_json)
