"""The command `tierctl rm`."""

from typing import Annotated

import typer

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.remove import plan_removal, remove
from tierctl.engine.storage.visibility import hidden_tiers
from tierctl.policies.planning.actions import Delete
from tierctl.tiers import layout
from tierctl.tools import changes, options


def command(
    ctx: typer.Context,
    checkpoint: options.Checkpoint,
    source: Annotated[str | None, options.tier("--from", "Delete only the copy on this tier.")] = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Delete a checkpoint, whatever the keep rules say.

    It also deletes its weights, and a base that no other checkpoint needs. It refuses to delete the lowest
    copy of a pinned checkpoint, or a copy that is being read.

    Examples:
      tierctl rm 1000
      tierctl rm 1000 --from nvme --yes
    """
    hidden = None
    with changes.tracking(options.run_of(ctx), dry_run=dry_run, quiet=as_json) as context:
        if deletions := plan_removal(context, checkpoint, source):
            id = layout.checkpoint_of(deletions[0].subject)
            tiers = ", ".join(dict.fromkeys(deletion.tier for deletion in deletions))
            if source is None or context.run.policy.tier(source).per_node:
                advice = "a job can restore from copies that are left there, so run this there too"
                hidden = changes.note_hidden(context, id, advice)
            remainder = _describe_remainder(context, deletions[0])
            changes.confirm(f"Delete {id} from {tiers}? {remainder}", skip=yes or dry_run)
            remove(context, deletions)
    changes.finish(context, as_json, **changes.hidden_as_data(hidden))


def _describe_remainder(context: CommandContext, deletion: Delete) -> str:
    """Returns a sentence that says what will be left of the checkpoint after the deletion."""
    for tier, id in deletion.relies_on:
        if layout.is_weights_id(id):
            return f"Its weights stay on {tier}."
        is_share = context.inventory[tier].copies[id].is_share
        return f"Only a share stays on {tier}." if is_share else f"A copy stays on {tier}."
    hidden = hidden_tiers(context.run.policy, context.inventory, layout.checkpoint_of(deletion.subject))
    return "No copy that is visible from this node will be left." if hidden else "No copy will be left."
