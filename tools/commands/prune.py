"""The command `tierctl prune`."""

import typer

from tierctl.engine.operations.components import all_checkpoints, copies_on
from tierctl.engine.operations.maintenance import prune
from tierctl.tools import changes, options, render


def command(ctx: typer.Context, dry_run: options.DryRun = False, as_json: options.Json = False) -> None:
    """Delete the copies that no rule keeps, and what crashes left.

    A dry run also shows why each remaining copy is kept.

    Examples:
      tierctl prune --dry-run
      tierctl prune
    """
    with changes.tracking(options.run_of(ctx), dry_run=dry_run, quiet=as_json) as context:
        prune(context)
    reasons, kept = context.plan().kept, []
    stored = {tier: copies_on(context.inventory, tier) for tier in context.run.listed(context.inventory)}
    for checkpoint in reversed(all_checkpoints(context.inventory)):
        copies = ((tier, each.get(checkpoint.checkpoint_id)) for tier, each in stored.items())
        for tier, id in ((tier, copy.id) for tier, copy in copies if copy and (tier, copy.id) in reasons):
            kept.append(
                {"checkpoint": id, "step": checkpoint.step, "tier": tier, "reasons": reasons[tier, id]}
            )
            if dry_run and not as_json:
                render.line(f"would keep {id} on {tier}: {'; '.join(reasons[tier, id])}")
    changes.finish(context, as_json, "nothing to prune", kept=kept)
