"""tierctl rm"""

from typing import Annotated

import typer

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.remove import choose, remove
from tierctl.engine.storage.visibility import out_of_sight
from tierctl.policies.planning.actions import Delete
from tierctl.tools import changes, options


def command(
    context: typer.Context,
    checkpoint: options.Checkpoint,
    source: Annotated[str | None, options.tier("--from", "Only this copy.")] = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Delete a checkpoint, whatever the keep rules say. One that is pinned or being read stays."""
    unseen = None
    with changes.operating(options.run_of(context), dry_run=dry_run, quiet=as_json) as operator:
        if deletions := choose(operator, checkpoint, source):
            id, tiers = deletions[0].subject, ", ".join(deletion.tier for deletion in deletions)
            if source is None or operator.run.policy.tier(source).per_node:
                advice = "a job can restore from copies that are left there, so run this there too"
                unseen = changes.note_unseen(operator, id, advice)
            changes.confirm(
                f"Delete {id} from {tiers}? {_what_stays(operator, deletions[0])}", skip=yes or dry_run
            )
            remove(operator, deletions)
    changes.conclude(operator, as_json, out_of_sight=unseen)


def _what_stays(operator: CommandContext, deletion: Delete) -> str:
    for tier, id in deletion.relies_on:
        is_share = operator.inventory[tier].copies[id].is_share
        return f"Only a share stays on {tier}." if is_share else f"A copy stays on {tier}."
    is_blind = out_of_sight(operator.run.policy, operator.inventory, deletion.subject)
    return "No copy in sight will be left." if is_blind else "No copy will be left."
