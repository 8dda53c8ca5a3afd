"""tierctl annotate"""

from typing import Annotated

import typer

from tierctl.engine.operations.marks import annotate
from tierctl.tools import changes, options


def command(
    context: typer.Context,
    checkpoint: options.Checkpoint,
    pairs: Annotated[list[str], typer.Argument(metavar="NAME=NUMBER...", help="Such as val_loss=1.83.")],
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Add or replace a checkpoint's metrics, for the rules best and milestones."""
    metrics = options.metrics(pairs)
    with changes.operating(options.run_of(context), dry_run=dry_run, quiet=as_json) as operator:
        annotate(operator, operator.find(checkpoint), metrics)
    changes.conclude(operator, as_json)
