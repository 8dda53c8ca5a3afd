"""tierctl ls"""

from datetime import datetime, timezone
from typing import Any

import typer

from tierctl.engine.resume import is_new_run
from tierctl.engine.run import Run
from tierctl.engine.sight import describe_share, out_of_sight
from tierctl.policies.actions import Delete
from tierctl.policies.lineage import Lineage
from tierctl.policies.planner import plan
from tierctl.policies.units import format_size
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.manifest import Manifest
from tierctl.tools import options, render


def command(context: typer.Context, as_json: options.Json = False) -> None:
    """List the checkpoints, newest first, and why each copy stays or goes."""
    run = options.run_of(context)
    inventory = run.survey()
    entries, unseen = describe_all(run, inventory), out_of_sight(run.policy, inventory)
    is_new = is_new_run(run, inventory) and not unseen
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


def describe_all(run: Run, inventory: Inventory) -> list[dict[str, Any]]:
    planned, live = plan(run.policy, inventory, datetime.now(timezone.utc)), Lineage(inventory).live
    going = {(a.tier, a.subject): a.reason for a in planned.actions if isinstance(a, Delete)}
    entries = []
    for id, checkpoint in reversed(inventory.checkpoints.items()):
        tiers = inventory.holders(id)
        copies = {tier: inventory.copies[tier][id] for tier in tiers}
        entries.append(
            {
                "id": id,
                "step": checkpoint.step,
                "time": checkpoint.time,
                "bytes": checkpoint.bytes,
                "metrics": inventory.marks.metrics(checkpoint),
                "pins": inventory.marks.labels.get(id, []),
                "tiers": tiers,
                "live": id in live,
                "stays": {
                    t: planned.kept.get((t, id), ["out of sight"]) for t in tiers if (t, id) not in going
                },
                "goes": {tier: going[tier, id] for tier in tiers if (tier, id) in going},
                "ranks": len(checkpoint.parts),
                "shares": {tier: share_as_data(copy) for tier, copy in copies.items() if copy.is_share},
            }
        )
    return entries


def share_as_data(share: Manifest) -> dict[str, Any]:
    return {"ranks": list(share.held or ()), "replicas": list(share.spare or ()), "bytes": share.footprint}


def fate(entry: dict[str, Any], tier: str) -> str:
    return f"goes: {entry['goes'][tier]}" if tier in entry["goes"] else "; ".join(entry["stays"][tier])


def warn_of_gaps(run: Run, inventory: Inventory) -> None:
    unreadable = [error for listing in inventory.listings.values() for error in listing.unreadable.values()]
    damaged = [
        f'{run.tiers[tier].describe(id)} is damaged; run "tierctl verify --repair {id}"'
        for tier, listing in inventory.listings.items()
        for id in sorted(listing.damaged)
    ]
    for gap in [*run.outages(inventory), *unreadable, *damaged, *inventory.unreadable_marks.values()]:
        render.warning(gap)


def _row(run: Run, inventory: Inventory, entry: dict[str, Any]) -> list[object]:
    shares = {t: f" [{describe_share(inventory.copies[t][entry['id']])}]" for t in entry["shares"]}
    return [
        entry["step"] if entry["live"] else f"{entry['step']} (abandoned)",
        entry["id"],
        render.moment(entry["time"], run.policy),
        format_size(entry["bytes"]),
        render.metrics(entry["metrics"]),
        ", ".join(entry["pins"]),
        ", ".join(f"{tier}{shares.get(tier, '')} ({fate(entry, tier)})" for tier in entry["tiers"]),
    ]
