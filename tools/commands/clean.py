"""The command `tierctl clean`."""

import typer

from tierctl.engine.operations.maintenance import clean
from tierctl.tools import changes, options, render


def command(ctx: typer.Context, dry_run: options.DryRun = False, as_json: options.Json = False) -> None:
    """Delete this node's copies that a lower tier also has.

    It frees the memory and the disk of the node that it runs on, as in a job's epilogue.

    Examples:
      tierctl clean --dry-run
      tierctl clean
    """
    with changes.tracking(options.run_of(ctx), dry_run=dry_run, quiet=as_json) as context:
        tiers = clean(context)
    listings = ((tier, context.inventory[tier]) for tier in tiers)
    left = [
        {"checkpoint": id, "tier": tier}
        for tier, each in listings
        for id in [*each.copies, *each.weights_only]
    ]
    if left and not as_json:
        copies = render.count(len(left), "copy stays", "copies stay")
        render.line(f'{copies}: in use, promoted by hand, or not on a lower tier; see "tierctl ls"')
    hidden = changes.note_hidden(context, None, "this command frees only the node that it runs on")
    changes.finish(context, as_json, "nothing to clean", left=left, **changes.hidden_as_data(hidden))
