"""tierctl pin"""

import shlex
from typing import Annotated

import typer

from tierctl.engine.operations.marks import pin
from tierctl.policies.planning.actions import Copy
from tierctl.tools import changes, options, render


def command(
    context: typer.Context,
    checkpoint: options.Checkpoint,
    label: Annotated[str, typer.Argument(metavar="LABEL", help="Its name from now on, such as v1.0.")],
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Keep a checkpoint for good, under a label. It is sent on to the last tier."""
    with changes.operating(options.run_of(context), dry_run=dry_run, quiet=as_json) as operator:
        chosen = operator.find(checkpoint)
        pin(operator, chosen, label)
    changes.conclude(operator, as_json, f"{chosen.id} has that label already")
    if operator.inventory.is_split(chosen.id) and not as_json:
        command = f"tierctl promote {chosen.id} --to {shlex.quote(operator.run.home.name)}"
        render.line(f'it lies only in shares on its nodes; a running job gathers it, or "{command}" on each')
        return
    copies = [a for a in operator.plan().actions if isinstance(a, Copy) and a.subject == chosen.id]
    if copies and not as_json:
        nightly = operator.run.policy.tier(copies[-1].tier).promote == "nightly"
        who = 'the next "tierctl archive"' if nightly else 'a running job, or "tierctl promote",'
        render.line(f"{who} sends it to {copies[-1].tier}")
