"""tierctl rm"""

from typing import Annotated

import typer

from tierctl.engine.operations.remove import choose, remove
from tierctl.tools import changes, options


def command(
    context: typer.Context,
    checkpoint: options.Checkpoint,
    source: Annotated[str | None, typer.Option("--from", metavar="TIER", help="Only this copy.")] = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Delete a checkpoint, whatever the keep rules say. One that is pinned or being read stays."""
    with changes.operating(options.run_of(context), dry_run=dry_run, quiet=as_json) as operator:
        if deletions := choose(operator, checkpoint, source):
            first, tiers = deletions[0], ", ".join(deletion.tier for deletion in deletions)
            then = f"A copy stays on {first.relies_on[0][0]}." if first.relies_on else "No copy will be left."
            changes.confirm(f"Delete {first.subject} from {tiers}? {then}", skip=yes or dry_run)
            remove(operator, deletions)
    changes.conclude(operator, as_json)
