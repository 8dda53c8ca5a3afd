"""tierctl show"""

from typing import Annotated, Any

import typer

from tierctl.engine.operations.contents import contents, history
from tierctl.engine.storage.visibility import describe_share, out_of_sight
from tierctl.errors import Error
from tierctl.policies.config.units import format_size
from tierctl.policies.planning.lineage import LATEST
from tierctl.tiers import layout
from tierctl.tools import changes, options, render
from tierctl.tools.views.checkpoints import describe_all, describe_step, fate, warn_of_gaps


def command(
    context: typer.Context,
    checkpoint: options.Checkpoint = LATEST,
    every_part: Annotated[
        bool, typer.Option("--all", help="Read every rank's record, however many.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show one checkpoint: its lineage, copies, files and tensors."""
    run = options.run_of(context)
    inventory = run.list_tiers()
    chosen = run.find(inventory, checkpoint)
    entry = next(entry for entry in describe_all(run, inventory) if entry["id"] == chosen.id)
    shares = {tier: describe_share(inventory.copies[tier][chosen.id]) for tier in entry["shares"]}
    copies = [
        {
            "tier": tier,
            "share": shares.get(tier),
            "path": run.tiers[tier].locate(chosen.id),
            "fate": fate(entry, tier),
        }
        for tier in entry["tiers"]
    ]
    entry |= {"run": chosen.run, "kind": chosen.kind, "lineage": history(inventory, chosen), "copies": copies}
    unseen, failures = out_of_sight(run.policy, inventory, chosen.id), []
    entry["out_of_sight"] = changes.unseen_as_data(unseen)
    try:
        entry |= contents(run, inventory, chosen, every_part=every_part)._asdict()
    except Error as error:  # Where the copies lie matters most just when none can be read.
        entry["files"] = entry["tensors"] = entry["parts_read"] = None
        failures.append(str(error))
    if as_json:
        render.as_json(entry)
    else:
        _show(entry, f"{render.moment(chosen.time, run.policy)} {run.policy.timezone}")
    warn_of_gaps(run, inventory)
    if (read := entry["parts_read"]) and len(read) < len(chosen.parts) and not as_json:
        why = "this node has no others" if inventory.is_split(chosen.id) else "--all reads every one"
        render.note(f"the files and tensors are from the record of rank {layout.spell_numbers(read)}; {why}")
    if unseen:
        render.note(unseen)
    changes.exit_for(failures)


def _show(entry: dict[str, Any], time: str) -> None:
    facts = {
        "id": entry["id"],
        "step": describe_step(entry),
        "NaN/inf": entry["diverged_parameter"],
        "time": time,
        "size": format_size(entry["bytes"]),
        "ranks": entry["ranks"] if entry["ranks"] > 1 else None,
        "metrics": render.metrics(entry["metrics"]),
        "pins": ", ".join(entry["pins"]),
    }
    for name, value in facts.items():
        if value:
            render.line(f"{name + ':':9}{value}")
    files = [file for file in entry["files"] or [] if file["bytes"] is not None]
    sections = {
        ("GENERATION", "BY", "NODE", "UP TO STEP"): [link.values() for link in entry["lineage"]],
        ("COPY", "SHARE", "PATH", "WHY"): [copy.values() for copy in entry["copies"]],
        ("FILE", "SIZE"): [(file["name"], format_size(file["bytes"])) for file in files],
        ("TENSOR", "DTYPE", "SHAPE", "SPREAD"): [
            (t["name"], t["dtype"], t["shape"], t.get("spread")) for t in entry["tensors"] or []
        ],
    }
    for header, rows in sections.items():
        if rows:
            render.line()
            render.table(header, rows)
