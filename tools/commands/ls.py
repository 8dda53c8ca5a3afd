"""The command `tierctl ls`."""

from typing import Any

import typer

from tierctl.engine.operations.checkpoints import why_none_is_visible
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import describe_share, hidden_tiers
from tierctl.policies.config.units import format_size
from tierctl.tiers import layout
from tierctl.tiers.inventory import Inventory
from tierctl.tools import options, render
from tierctl.tools.views.checkpoints import (
    describe_all,
    describe_sizes,
    describe_step,
    holders_of,
    reason_on,
    warn_of_problems,
)


def command(ctx: typer.Context, as_json: options.Json = False) -> None:
    """List the checkpoints, and why each copy is kept or deleted.

    It lists the newest first. It exits with status 1 if it lists nothing although the run is not new.

    Examples:
      tierctl ls
      tierctl ls --json -c /lustre/ckpt/llama-7b
    """
    run = options.run_of(ctx)
    inventory = run.list_tiers()
    entries = describe_all(run, inventory)
    hidden = hidden_tiers(run.policy, inventory)
    error = why_none_is_visible(run, inventory)
    if as_json:
        render.as_json(entries)
    elif entries:
        time = f"TIME ({run.policy.timezone})"
        header = ["STEP", "ID", time, "SIZE", "SHARED", "DELETING FREES", "METRICS", "PINS", "COPIES"]
        has_components = any(
            each.base or each.weights for each in inventory.with_weights.checkpoints.values()
        )
        render.table(header, (_row(run, inventory, entry, with_sizes=has_components) for entry in entries))
    elif not error:
        render.line(f'the run "{run.policy.run}" has no checkpoints yet')
    warn_of_problems(run, inventory)
    if hidden:
        render.note(hidden if entries else f"no checkpoint is visible, but {hidden}")
    if error:  # The warnings and the note have given its causes.
        raise typer.Exit(error.exit_status)


def _row(run: Run, inventory: Inventory, entry: dict[str, Any], *, with_sizes: bool) -> list[object]:
    return [
        describe_step(entry),
        entry["id"],
        render.moment(entry["time"], run.policy),
        format_size(entry["bytes"]),
        describe_sizes(entry["shared"]),
        describe_sizes(entry["frees"]) if with_sizes else None,
        render.metrics(entry["metrics"]),
        ", ".join(entry["pins"]),
        ", ".join(_describe_copy(inventory, entry, tier) for tier in holders_of(entry)),
    ]


def _describe_copy(inventory: Inventory, entry: dict[str, Any], tier: str) -> str:
    is_weights = tier in entry["weights_only"]
    copy = inventory.with_weights.copies[tier][layout.weights_id(entry["id"]) if is_weights else entry["id"]]
    kind = ", ".join(
        filter(None, ["weights" if is_weights else None, describe_share(copy) if copy.is_share else None])
    )
    return f"{tier}{f' [{kind}]' if kind else ''} ({reason_on(entry, tier)})"
