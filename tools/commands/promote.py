"""The command `tierctl promote`."""

from typing import Annotated

import typer

from tierctl.engine.operations.promote import promote_named, promote_pending
from tierctl.tools import changes, options


def command(
    ctx: typer.Context,
    checkpoint: options.OptionalCheckpoint = None,
    source: options.From = None,
    to: Annotated[str | None, options.tier("--to", "Default: the tier below its lowest copy.")] = None,
    wait: options.Wait = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Copy a checkpoint to another tier, or make the pending copies.

    Copy a checkpoint down to keep it safe, or up to speed up a restart. That copy is kept for a day,
    whatever the keep rules say. With no checkpoint and no tier, the command makes the copies that are
    missing from the tiers with "promote: auto", as a job's mover would.

    Examples:
      tierctl promote
      tierctl promote 1000 --to archive
    """
    frozen = None
    with changes.tracking(options.run_of(ctx), dry_run=dry_run, quiet=as_json) as context:
        if checkpoint is None and source is None and to is None:
            frozen = promote_pending(context, wait=wait)
            idle = "" if frozen else "every auto tier has what the policy wants"
        else:
            chosen, to = promote_named(context, checkpoint, to, source, wait=wait)
            idle = f"{chosen.id} is on {to} already"
    changes.finish(context, as_json, idle)
    if frozen:
        raise frozen
