"""tierctl clean"""

import typer

from tierctl.engine.operations.maintenance import clean
from tierctl.tools import changes, options, render


def command(context: typer.Context, dry_run: options.DryRun = False, as_json: options.Json = False) -> None:
    """Free this node's memory and disk of the copies that are sealed lower down."""
    run = options.run_of(context)
    with changes.operating(run, dry_run=dry_run, quiet=as_json) as operator:
        freed = clean(operator)
    left = [{"checkpoint": id, "tier": tier} for tier in freed for id in operator.inventory[tier].copies]
    if left and not as_json:
        render.line(
            f"{render.count(len(left), 'copy stays', 'copies stay')}, being in use, promoted by hand, "
            'or nowhere lower down; see "tierctl ls"'
        )
    unseen = changes.note_unseen(operator, None, "this command frees only the node that it runs on")
    changes.conclude(operator, as_json, "nothing to clean", left=left, out_of_sight=unseen)
