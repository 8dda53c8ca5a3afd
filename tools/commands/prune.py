"""tierctl prune"""

import typer

from tierctl.engine.operations.maintenance import prune
from tierctl.tools import changes, options, render


def command(context: typer.Context, dry_run: options.DryRun = False, as_json: options.Json = False) -> None:
    """Delete the copies that nothing keeps, and what crashes left.

    A dry run also says why each other copy stays.
    """
    with changes.operating(options.run_of(context), dry_run=dry_run, quiet=as_json) as operator:
        prune(operator)
    reasons = operator.plan().kept
    kept = []
    for id, checkpoint in reversed(operator.inventory.checkpoints.items()):
        for tier in (tier for tier in operator.inventory.sources(id) if (tier, id) in reasons):
            kept.append(
                {"checkpoint": id, "step": checkpoint.step, "tier": tier, "reasons": reasons[tier, id]}
            )
            if dry_run and not as_json:
                render.line(f"would keep {id} on {tier}: {'; '.join(reasons[tier, id])}")
    changes.conclude(operator, as_json, "nothing to prune", kept=kept)
