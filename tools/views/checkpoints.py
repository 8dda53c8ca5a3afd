"""Describes a run's checkpoints, and why each copy is kept or will be deleted."""

from collections.abc import Container, Mapping
from typing import Any

from tierctl.engine.operations.checkpoints import as_data, newest_first, problems
from tierctl.engine.storage.run import Run
from tierctl.policies.config.units import format_size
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
    states = [line, "diverged" if entry["diverged"] else None, None if entry["tiers"] else "weights only"]
    notes = ", ".join(filter(None, states))
    return f"{entry['step']} ({notes})" if notes else str(entry["step"])


def holders_of(entry: dict[str, Any]) -> list[str]:
    """Returns the tiers that have the checkpoint or its weights, fastest first."""
    return list(entry["frees"])


def describe_sizes(sizes: Mapping[str, int]) -> str:
    """Returns the sizes by tier that are not 0, as in "nvme 1.2 GB, lustre 800 MB"."""
    return ", ".join(f"{tier} {format_size(size)}" for tier, size in sizes.items() if size)


def brief(checkpoint: Manifest) -> dict[str, Any]:
    return {"id": checkpoint.checkpoint_id, "step": checkpoint.step, "time": checkpoint.time}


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
