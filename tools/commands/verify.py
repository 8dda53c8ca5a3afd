"""The command `tierctl verify`."""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from tierctl.engine.operations.verify import request_thaw, verify
from tierctl.errors import Frozen
from tierctl.tiers import layout
from tierctl.tools import changes, options, render


def command(
    ctx: typer.Context,
    checkpoint: options.OptionalCheckpoint = None,
    source: options.From = None,
    repair: Annotated[bool, typer.Option("--repair", help="Rewrite damaged copies from the others.")] = False,
    thaw: Annotated[bool, typer.Option("--thaw", help="Start thawing the frozen copies.")] = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Read back every copy, and check it against its checksums.

    Without CKPT it verifies all checkpoints, and the marks too. A damaged copy stops counting toward the
    keep rules. A base that several checkpoints share is read once on each tier.

    Examples:
      tierctl verify latest --from archive
      tierctl verify --repair
    """
    run = options.run_of(ctx)
    tiers = list(run.tiers) if source is None else [run.tier(source).name]
    findings = []
    with changes.tracking(run, dry_run=dry_run, quiet=as_json) as context:
        context.require_run()
        chosen = None if checkpoint is None else run.find(context.inventory, checkpoint, or_weights=True)
        id = chosen.checkpoint_id if chosen else None
        if chosen and source:
            listing = context.inventory[source].with_weights
            if chosen.checkpoint_id not in map(layout.checkpoint_of, [*listing.copies, *listing.unreadable]):
                run.sources(context.inventory, chosen, source)  # Raises, and says where the copies are.
        for finding in verify(context, id, tiers, repair=repair):
            if finding.state == "frozen" and thaw and not dry_run:
                finding = request_thaw(context, finding)
            findings.append(finding)
            if not as_json:
                detail = f": {finding.detail}" if finding.detail else ""
                render.line(f"{finding.state:10}  {finding.subject} on {finding.tier}{detail}")

    states = Counter("waiting" if finding.awaits_thaw else finding.state for finding in findings)
    if states["damaged"]:
        advice = "" if repair else '; run "tierctl verify --repair" to repair from the other copies'
        context.fail(f"{_copies_are(states['damaged'])} damaged{advice}")
    if states["unreadable"]:
        context.fail(f"{render.count(states['unreadable'], 'copy', 'copies')} could not be read")
    if checkpoint is None and source is None:
        context.fail(*run.lost_pins(context.inventory))
    is_per_node = any(run.policy.tier(name).per_node for name in tiers)
    hidden = changes.note_hidden(context, id, "verify it on those nodes") if is_per_node else None
    idle = f"{_copies_are(states['ok'])} whole" if findings else "nothing to verify"
    if weights := sum(each.state == "ok" and layout.is_weights_id(each.subject) for each in findings):
        idle += f", counting {weights} with only the weights"
    changes.finish(
        context, as_json, idle, findings=list(map(asdict, findings)), **changes.hidden_as_data(hidden)
    )
    if states["waiting"]:
        waiting = render.count(states["waiting"], "damaged copy", "damaged copies")
        raise Frozen(f"only a frozen copy can repair {waiting}; repair again after its thaw")
    if states["frozen"]:
        advice = "verify again after the thaw" if thaw else "--thaw starts a thaw, which may cost money"
        raise Frozen(f"{_copies_are(states['frozen'])} frozen and unread; {advice}")


def _copies_are(number: int) -> str:
    return render.count(number, "copy is", "copies are")
