"""tierctl promote"""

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
    context: typer.Context,
    checkpoint: options.AnyCheckpoint = None,
    source: options.From = None,
    to: Annotated[str | None, options.tier("--to", "Default: the next tier down.")] = None,
    wait: options.Wait = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Copy a checkpoint down, or up to warm a restart.

    No keep rule deletes that copy for a day. With no checkpoint and no tier, finish what the
    policy wants on the auto tiers, as a job's mover would.
    """
    pending: Frozen | None = None
    with changes.operating(options.run_of(context), dry_run=dry_run, quiet=as_json) as operator:
        if checkpoint is None and source is None and to is None:
            idle = "every auto tier has what the policy wants"
            try:
                once_thawed(partial(catch_up, operator), wait=wait)
            except Frozen as error:
                pending, idle = error, ""
                if operator.failures:  # Trying later would not mend those, so the status is theirs.
                    operator.fail(error)
        else:
            for name in filter(None, (source, to)):
                operator.run.tier(name)
            chosen = operator.find(LATEST if checkpoint is None else checkpoint)
            to = next_tier_down(operator, chosen, source) if to is None else to
            once_thawed(partial(promote, operator, chosen, to, source), wait=wait)
            idle = f"{chosen.id} is on {to} already"
    changes.conclude(operator, as_json, idle)
    if pending:
        raise pending
