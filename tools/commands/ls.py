"""tierctl ls"""

from typing import Any

import typer

from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import describe_share, out_of_sight
from tierctl.policies.config.units import format_size
from tierctl.tiers.inventory import Inventory
from tierctl.tools import options, render
from tierctl.tools.views.checkpoints import describe_all, describe_step, fate, warn_of_gaps


def command(context: typer.Context, as_json: options.Json = False) -> None:
    """List the checkpoints, newest first, and why each copy stays or goes."""
    run = options.run_of(context)
    inventory = run.list_tiers()
    entries, unseen = describe_all(run, inventory), out_of_sight(run.policy, inventory)
    is_new = run.is_new(inventory) and not unseen
    if as_json:
        render.as_json(entries)
    elif entries:
        header = ["STEP", "ID", f"TIME ({run.policy.timezone})", "SIZE", "METRICS", "PINS", "COPIES"]
        render.table(header, (_row(run, inventory, entry) for entry in entries))
    elif is_new:
        render.line(f'the run "{run.policy.run}" has no checkpoints yet')
    warn_of_gaps(run, inventory)
    if unseen:
        render.note(unseen if entries else f"no checkpoint is in sight, but {unseen}")
    if not entries and not is_new:  # To a script, this must not look like a new run.
        raise typer.Exit(1)


def _row(run: Run, inventory: Inventory, entry: dict[str, Any]) -> list[object]:
    shares = {t: f" [{describe_share(inventory.copies[t][entry['id']])}]" for t in entry["shares"]}
    return [
        describe_step(entry),
        entry["id"],
        render.moment(entry["time"], run.policy),
        format_size(entry["bytes"]),
        render.metrics(entry["metrics"]),
        ", ".join(entry["pins"]),
        ", ".join(f"{tier}{shares.get(tier, '')} ({fate(entry, tier)})" for tier in entry["tiers"]),
    ]
