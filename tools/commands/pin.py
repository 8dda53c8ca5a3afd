"""The command `tierctl pin`."""

import shlex
from typing import Annotated

import typer

from tierctl.engine.operations.marks import pin
from tierctl.policies.planning.actions import Copy
from tierctl.tools import changes, options, render


def command(
    ctx: typer.Context,
    checkpoint: options.Checkpoint,
    label: Annotated[str, typer.Argument(metavar="LABEL", help="A name for the checkpoint, such as v1.0.")],
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Keep a checkpoint permanently, under a label.

    A running job, "promote" or "archive" then copies it to the last tier.

    Examples:
      tierctl pin latest release
      tierctl pin 1000 before-decay
    """
    with changes.tracking(options.run_of(ctx), dry_run=dry_run, quiet=as_json) as context:
        chosen = context.find(checkpoint, or_weights=True)
        pin(context, chosen, label)
    changes.finish(context, as_json, f"{chosen.checkpoint_id} has that label already")
    if as_json:
        return
    if chosen.is_weights_only:
        render.line("only its weights are left, so the pin keeps those")
    if context.inventory.with_weights.is_split(chosen.id):
        promote = f"tierctl promote {chosen.id} --to {shlex.quote(context.run.home.name)}"
        render.line(f'only shares of it exist; a running job gathers them, or run "{promote}" on each node')
    elif copies := [a for a in context.plan().actions if isinstance(a, Copy) and a.subject == chosen.id]:
        is_nightly = context.run.policy.tier(copies[-1].tier).promote == "nightly"
        sender = 'the next "tierctl archive"' if is_nightly else 'a running job, or "tierctl promote",'
        render.line(f"{sender} sends it to {copies[-1].tier}")
