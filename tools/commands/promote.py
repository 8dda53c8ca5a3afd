"""The command `tierctl promote`."""

from functools import partial
from typing import Annotated

import typer

from tierctl.engine.operations.maintenance import catch_up
from tierctl.engine.operations.promote import next_tier_down, promote
from tierctl.engine.storage.thaw import once_thawed
from tierctl.errors import Frozen
from tierctl.policies.planning.lineage import LATEST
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
    frozen: Frozen | None = None
    with changes.tracking(options.run_of(ctx), dry_run=dry_run, quiet=as_json) as context:
        if checkpoint is None and source is None and to is None:
            idle = "every auto tier has what the policy wants"
            try:
                once_thawed(partial(catch_up, context), wait=wait)
            except Frozen as error:
                frozen, idle = error, ""
                if context.failures:  # A retry would not fix these failures, so exit with 1 and not 75.
                    context.fail(error)
        else:
            for name in filter(None, (source, to)):
                context.run.tier(name)  # Raises for an unknown tier.
            chosen = context.find(LATEST if checkpoint is None else checkpoint)
            to = next_tier_down(context, chosen, source) if to is None else to
            once_thawed(partial(promote, context, chosen, to, source), wait=wait)
            idle = f"{chosen.id} is on {to} already"
    changes.finish(context, as_json, idle)
    if frozen:
        raise frozen
