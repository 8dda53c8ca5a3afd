"""The command `tierctl annotate`."""

from typing import Annotated

import typer

from tierctl.engine.operations.marks import annotate
from tierctl.tools import changes, options


def command(
    ctx: typer.Context,
    checkpoint: options.Checkpoint,
    pairs: Annotated[list[str], typer.Argument(metavar="NAME=NUMBER...", help="Such as val_loss=1.83.")],
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Add or replace a checkpoint's metrics.

    The keep rules "best" and "milestones" use them like the metrics that were saved with it.

    Examples:
      tierctl annotate 1000 val_loss=1.83 mmlu=0.61
    """
    metrics = options.parse_metrics(pairs)
    with changes.tracking(options.run_of(ctx), dry_run=dry_run, quiet=as_json) as context:
        annotate(context, context.find(checkpoint, or_weights=True), metrics)
    changes.finish(context, as_json)
