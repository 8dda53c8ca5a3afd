"""tierctl rollback"""

import typer

from tierctl.engine.operations.marks import abandoned_by_rollback, give_up, rollback, unseen_beside_job
from tierctl.policies.planning.lineage import is_latest
from tierctl.tools import changes, options, render


def command(
    context: typer.Context,
    checkpoint: options.Checkpoint,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Make an earlier checkpoint the latest.

    Nothing is deleted now, but the later checkpoints are abandoned, and a running job is refused
    its next save. Rolling back to an abandoned checkpoint undoes it. It also chooses between two
    unrelated histories, and gives up the checkpoints that a job could not see. While
    there are such, "latest" does only that, and a running job goes on.
    """
    with changes.operating(options.run_of(context), dry_run=dry_run, quiet=as_json) as operator:
        chosen = operator.find(checkpoint)
        for outage in operator.run.outages(operator.inventory):
            render.warning(outage)
        if is_latest(checkpoint) and (abandoned := unseen_beside_job(operator)):
            unseen = changes.note_unseen(operator, None, "no checkpoint there is given up")
            changes.confirm(
                f"Give up {render.count(len(abandoned), 'checkpoint')} that the job could not see? "
                "It goes on saving.",
                skip=yes or dry_run,
            )
            give_up(operator, abandoned)
        else:
            abandoned = abandoned_by_rollback(operator, chosen)
            unseen = changes.note_unseen(operator, None, "any later checkpoints there are abandoned too")
            up_to = f", up to step {max(other.step for other in abandoned)}," if abandoned else ""
            changes.confirm(
                f"Roll back to {chosen.id}? That abandons {render.count(len(abandoned), 'checkpoint')}"
                f"{up_to} and stops any running job from saving.",
                skip=yes or dry_run,
            )
            rollback(operator, chosen)
    changes.conclude(operator, as_json, abandoned=[other.id for other in abandoned], out_of_sight=unseen)
