"""The command `tierctl rollback`."""

import typer

from tierctl.engine.operations.rollback import Rollback
from tierctl.tools import changes, options, render


def command(
    ctx: typer.Context,
    checkpoint: options.Checkpoint,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Make an earlier checkpoint the latest.

    It deletes nothing, but the later checkpoints are abandoned, and a running job's next save fails. To
    undo it, roll back to an abandoned checkpoint.

    It also chooses between two unrelated histories, and abandons the unseen checkpoints: those that a job
    could not see when it started. While there are unseen checkpoints, "rollback latest" only abandons
    them, and a running job continues.

    Examples:
      tierctl rollback 500 --dry-run
      tierctl rollback 500
    """
    with changes.tracking(options.run_of(ctx), dry_run=dry_run, quiet=as_json) as context:
        rollback = Rollback(context, checkpoint)
        abandoned = rollback.abandoned
        count = render.count(len(abandoned), "checkpoint")
        if rollback.stops_job:
            hidden = changes.note_hidden(context, None, "any later checkpoints there are abandoned too")
            up_to = f", up to step {max(other.step for other in abandoned)}," if abandoned else ""
            effect = f"abandons {count}{up_to} and stops any running job from saving"
            question = f"Roll back to {rollback.checkpoint.id}? That {effect}."
        else:
            hidden = changes.note_hidden(context, None, "no checkpoint there is given up")
            question = f"Give up {count} that the job could not see? The job keeps saving."
        changes.confirm(question, skip=yes or dry_run)
        rollback.perform()
    changes.finish(
        context, as_json, abandoned=[c.checkpoint_id for c in abandoned], **changes.hidden_as_data(hidden)
    )
