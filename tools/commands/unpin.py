"""tierctl unpin"""

from typing import Annotated

import typer

from tierctl.engine.operations.marks import unpin
from tierctl.tools import changes, options


def command(
    context: typer.Context,
    label: Annotated[str, typer.Argument(metavar="LABEL")],
    only: Annotated[
        str | None, typer.Option(metavar="ID", help="Only from this checkpoint, if several have the label.")
    ] = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Take a label away, and leave its checkpoint to the keep rules again."""
    with changes.operating(options.run_of(context), dry_run=dry_run, quiet=as_json) as operator:
        unpin(operator, label, only)
    changes.conclude(operator, as_json)
