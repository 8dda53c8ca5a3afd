"""tierctl show"""

from typing import Any

import typer

from tierctl.engine.operations.contents import contents, history
from tierctl.errors import Error
from tierctl.policies.lineage import LATEST
from tierctl.policies.units import format_size
from tierctl.tools import changes, options, render
from tierctl.tools.commands.ls import describe_all, fate, warn_of_gaps


def command(
    context: typer.Context, checkpoint: options.Checkpoint = LATEST, as_json: options.Json = False
) -> None:
    """Show one checkpoint: its lineage, copies, files and tensors."""
    run = options.run_of(context)
    inventory = run.survey()
    chosen = run.find(inventory, checkpoint)
    entry = next(entry for entry in describe_all(run, inventory) if entry["id"] == chosen.id)
    copies = [
        {"tier": tier, "path": run.tiers[tier].locate(chosen.id), "fate": fate(entry, tier)}
        for tier in entry["tiers"]
    ]
    entry |= {"run": chosen.run, "kind": chosen.kind, "lineage": history(inventory, chosen), "copies": copies}
    failures = []
    try:
        entry["files"], entry["tensors"] = contents(run, inventory, chosen)
    except Error as error:  # Where the copies lie matters most just when none can be read.
        entry["files"] = entry["tensors"] = None
        failures.append(str(error))
    if as_json:
        render.as_json(entry)
    else:
        _show(entry, f"{render.moment(chosen.time, run.policy)} {run.policy.timezone}")
    warn_of_gaps(run, inventory)
    changes.exit_for(failures)


def _show(entry: dict[str, Any], time: str) -> None:
    facts = {
        "id": entry["id"],
        "step": f"{entry['step']}{'' if entry['live'] else ' (abandoned)'}",
        "time": time,
        "size": format_size(entry["bytes"]),
        "metrics": render.metrics(entry["metrics"]),
        "pins": ", ".join(entry["pins"]),
    }
    for name, value in facts.items():
        if value:
            render.line(f"{name + ':':9}{value}")
    sections = {
        ("GENERATION", "BY", "NODE", "UP TO STEP"): [link.values() for link in entry["lineage"]],
        ("COPY", "PATH", "WHY"): [copy.values() for copy in entry["copies"]],
        ("FILE", "SIZE"): [(file["name"], format_size(file["bytes"])) for file in entry["files"] or []],
        ("TENSOR", "DTYPE", "SHAPE"): [tensor.values() for tensor in entry["tensors"] or []],
    }
    for header, rows in sections.items():
        if rows:
            render.line()
            render.table(header, rows)
