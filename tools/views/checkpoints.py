"""Describes a run's checkpoints, and why each copy is kept or will be deleted."""

from collections.abc import Container
from typing import Any

from tierctl.engine.operations.checkpoints import as_data, newest_first, problems
from tierctl.engine.storage.run import Run
from tierctl.policies.planning.eviction import Loss
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tools import render


def describe_all(run: Run, inventory: Inventory) -> list[dict[str, Any]]:
    """Returns the entries of `ls --json`, newest first."""
    return list(map(as_data, newest_first(run, inventory)))


def describe_step(entry: dict[str, Any]) -> str:
    """Returns the step with its state, as in "500 (abandoned)"."""
    line = "unseen" if entry["unseen"] else None if entry["live"] else "abandoned"
    notes = ", ".join(filter(None, [line, "diverged" if entry["diverged"] else None]))
    return f"{entry['step']} ({notes})" if notes else str(entry["step"])


def brief(checkpoint: Manifest) -> dict[str, Any]:
    return {"id": checkpoint.id, "step": checkpoint.step, "time": checkpoint.time}


def loss_as_data(loss: Loss) -> dict[str, Any]:
    cause = {"evicted_from": loss.evicted_from, "wanted_by": list(loss.wanted_by)}
    return {**brief(loss.checkpoint), **cause, "reported": loss.reported}


def reason_on(entry: dict[str, Any], tier: str) -> str:
    """Returns why the copy on that tier is kept, or why it will be deleted."""
    return f"goes: {entry['goes'][tier]}" if tier in entry["goes"] else "; ".join(entry["stays"][tier])


def warn_of_problems(run: Run, inventory: Inventory, skip: Container[str] = ()) -> None:
    """Warns of outages, damage, lost pins and conflicts, except for the messages in `skip`."""
    for problem in problems(run, inventory):
        if problem not in skip:
            render.warning(problem)
