"""The command `tierctl show`."""

from typing import Annotated, Any

import typer

from tierctl.engine.operations.components import copies_on
from tierctl.engine.operations.contents import generations_of, read_contents
from tierctl.engine.operations.started_from import source_of
from tierctl.engine.storage.visibility import describe_share, hidden_tiers
from tierctl.errors import Error
from tierctl.policies.config.units import format_size
from tierctl.policies.planning.lineage import LATEST
from tierctl.tiers import layout
from tierctl.tools import changes, options, render
from tierctl.tools.views.checkpoints import (
    describe_all,
    describe_sizes,
    describe_step,
    holders_of,
    reason_on,
    warn_of_problems,
)


def command(
    ctx: typer.Context,
    checkpoint: options.Checkpoint = LATEST,
    every_part: Annotated[bool, typer.Option("--all", help="Read the record of every rank.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show one checkpoint's lineage, copies, files and tensors.

    With more than 64 ranks, it reads only a sample of their records unless --all is given.

    Examples:
      tierctl show
      tierctl show v1.0 --json
    """
    run = options.run_of(ctx)
    inventory = run.list_tiers()
    chosen = run.find(inventory, checkpoint, or_weights=True)
    entry = next(entry for entry in describe_all(run, inventory) if entry["id"] == chosen.checkpoint_id)
    entry |= {
        "run": chosen.run,
        "kind": chosen.kind,
        "source": source_of(inventory, chosen),
        "lineage": generations_of(inventory, chosen),
        "base": chosen.base and chosen.base.id,
        "weights": list(chosen.weights.paths) if chosen.weights else None,
        "copies": [],
    }
    for tier in holders_of(entry):
        copy = copies_on(inventory, tier)[chosen.checkpoint_id]
        share, path = describe_share(copy) if copy.is_share else None, run.tiers[tier].locate(copy.id)
        entry["copies"].append({"tier": tier, "share": share, "path": path, "fate": reason_on(entry, tier)})
    hidden = hidden_tiers(run.policy, inventory, chosen.checkpoint_id)
    entry |= changes.hidden_as_data(hidden)
    failures = []
    try:
        entry |= read_contents(run, inventory, chosen, every_part=every_part)._asdict()
    except Error as error:  # The paths of the copies matter most when none can be read.
        entry["files"] = entry["tensors"] = entry["parts_read"] = None
        failures.append(str(error))
    if as_json:
        render.as_json(entry)
    else:
        _show(entry, f"{render.moment(chosen.time, run.policy)} {run.policy.timezone}")
    warn_of_problems(run, inventory)
    if (read := entry["parts_read"]) and len(read) < len(chosen.parts) and not as_json:
        why = (
            "this node has no others"
            if inventory.with_weights.is_split(chosen.id)
            else "--all reads every one"
        )
        render.note(f"the files and tensors are from the record of rank {layout.format_ranges(read)}; {why}")
    if hidden:
        render.note(hidden)
    changes.exit_if_failed(failures)


def _show(entry: dict[str, Any], time: str) -> None:
    fields = {
        "id": entry["id"],
        "step": describe_step(entry),
        "NaN/inf": entry["diverged_parameter"],
        "time": time,
        "size": format_size(entry["bytes"]),
        "weights": ", ".join(entry["weights"] or ()),
        "base": entry["base"],
        "shared": describe_sizes(entry["shared"]),
        "frees": describe_sizes(entry["frees"]) if entry["base"] or entry["weights"] else None,
        "ranks": entry["ranks"] if entry["ranks"] > 1 else None,
        "metrics": render.metrics(entry["metrics"]),
        "pins": ", ".join(entry["pins"]),
        "source": entry["source"],
    }
    for name, value in fields.items():
        if value:
            render.line(f"{name + ':':9}{value}")
    files = [file for file in entry["files"] or [] if file["bytes"] is not None]
    tensors = [(t["name"], t["dtype"], t["shape"], t.get("spread")) for t in entry["tensors"] or []]
    tables = {
        ("TAG", "TEXT"): entry["tags"].items(),
        ("GENERATION", "BY", "NODE", "UP TO STEP"): [generation.values() for generation in entry["lineage"]],
        ("COPY", "SHARE", "PATH", "WHY"): [copy.values() for copy in entry["copies"]],
        ("FILE", "SIZE"): [(file["name"], format_size(file["bytes"])) for file in files],
        ("TENSOR", "DTYPE", "SHAPE", "SPREAD"): tensors,
    }
    for header, rows in tables.items():
        if rows:
            render.line()
            render.table(header, rows)
