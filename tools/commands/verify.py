"""tierctl verify"""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from tierctl.engine.operations.verify import thawed, verify
from tierctl.errors import Frozen
from tierctl.tools import changes, options, render


def command(
    context: typer.Context,
    checkpoint: options.AnyCheckpoint = None,
    source: options.From = None,
    repair: Annotated[bool, typer.Option("--repair", help="Rewrite damaged copies from the others.")] = False,
    thaw: Annotated[bool, typer.Option("--thaw", help="Start to thaw the frozen copies.")] = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Read every byte of every copy back, of one checkpoint or of all."""
    run, findings = options.run_of(context), []
    tiers = list(run.tiers) if source is None else [run.tier(source).name]
    with changes.operating(run, dry_run=dry_run, quiet=as_json) as operator:
        operator.require_run()
        chosen = None if checkpoint is None else operator.find(checkpoint)
        if chosen and source and chosen.id not in operator.inventory[source].unreadable:
            run.sources(operator.inventory, chosen, source)
        for finding in verify(operator, chosen.id if chosen else None, tiers, repair=repair):
            if finding.state == "frozen" and thaw and not dry_run:
                finding = thawed(operator, finding)
            findings.append(finding)
            if not as_json:
                detail = f": {finding.detail}" if finding.detail else ""
                render.line(f"{finding.state:10}  {finding.subject} on {finding.tier}{detail}")

    states = Counter("waiting" if finding.awaits_thaw else finding.state for finding in findings)
    if states["damaged"]:
        advice = "" if repair else '; "tierctl verify --repair" mends what another tier has whole'
        operator.fail(f"{render.count(states['damaged'], 'copy is', 'copies are')} damaged{advice}")
    if states["unreadable"]:
        operator.fail(f"{render.count(states['unreadable'], 'copy', 'copies')} could not be read")
    for loss in run.lost_pins(operator.inventory) if checkpoint is source is None else ():
        operator.fail(loss)
    idle = f"{render.count(states['ok'], 'copy is', 'copies are')} whole" if findings else "nothing to verify"
    unseen = None
    if any(run.policy.tier(name).per_node for name in tiers):
        unseen = changes.note_unseen(operator, chosen.id if chosen else None, "verify it on those nodes")
    changes.conclude(operator, as_json, idle, findings=list(map(asdict, findings)), out_of_sight=unseen)
    if states["waiting"]:
        waiting = render.count(states["waiting"], "damaged copy", "damaged copies")
        raise Frozen(f"only a frozen copy can mend {waiting}; repair again after its thaw")
    if states["frozen"]:
        advice = (
            "verify again after the thaw" if thaw else "--thaw starts a thaw, which the store may charge for"
        )
        raise Frozen(f"{render.count(states['frozen'], 'copy is', 'copies are')} frozen and unread; {advice}")
