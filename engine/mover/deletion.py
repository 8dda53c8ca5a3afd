"""Deletes a copy, or what a crash left of one, after a last look at whether that is still safe."""

import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from functools import partial

from tierctl.engine.storage.new_marks import new_mark_names
from tierctl.engine.storage.run import Run
from tierctl.errors import Full
from tierctl.policies.planning.actions import Delete, Sweep
from tierctl.tiers import layout
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.threads import spawn

_NODE_DISK_TIMEOUT = 2.0


@contextmanager
def intent_to_delete(tier: Tier, checkpoint: str) -> Iterator[list[Lease]]:
    """Hold a delete lease, and give the others' leases. A tier too full for one can still delete."""
    with ExitStack() as stack:
        try:
            rivals = stack.enter_context(tier.leased(checkpoint, "delete"))
        except Full:
            rivals = [s for s in tier.leases() if s.checkpoint == checkpoint and s.is_live(time.time())]
        yield rivals


def news_against(run: Run, action: Delete, inventory: Inventory) -> str | None:
    """What has happened since the plan that makes the deletion unsafe. The caller holds its lease."""
    tier = run.tiers[action.tier]
    holders = {tier} if tier.driver.per_node else {tier, run.home}
    if any(new_mark_names(holder, inventory) for holder in holders):
        return "the run has new marks"
    for name, id in action.relies_on:
        # Leases first: of two deleters that rely on each other's copy, one then sees the other.
        purposes = {
            s.purpose for s in run.tiers[name].leases() if s.checkpoint == id and s.is_live(time.time())
        }
        if not run.tiers[name].has(id):
            return f'the copy of {id} on "{name}" is gone'
        if "delete" in purposes:
            return f'the copy of {id} on "{name}" is being deleted'
        if "damage" in purposes and not action.forced:  # A forced one has had its own parts read back.
            return f'the copy of {id} on "{name}" is damaged'
    for higher in (run.tiers[name] for name in action.could_repair):
        notes = spawn(partial(higher.lasting, action.subject, "damage"))
        # A node's disk that hangs must not hold up the tiers that take its place.
        if higher.driver.per_node and higher is not run.home and not wait([notes], _NODE_DISK_TIMEOUT).done:
            return f'tier "{higher.name}", whose copy it may have to repair, does not answer'
        if notes.result():
            return f'it can repair the copy on "{higher.name}"'
    return None


def erase(tier: Tier, checkpoint: str, rivals: list[Lease]) -> None:
    """Delete the copy. The note of damage goes last, or a later copy could trust a file that a crash left."""
    tier.erase(checkpoint)
    for lease in rivals:
        if lease.purpose == "damage":
            tier.remove_lease(lease)


def sweep(tier: Tier, action: Sweep) -> str | None:
    """Delete what a crash left, or return the obstacle. Taking the lease clears the dead ones.

    Only files that are seen go, since a manifest may not be visible from here yet.
    """
    with intent_to_delete(tier, action.subject) as rivals:
        if any(lease.purpose not in ("delete", "damage") for lease in rivals):
            return "it is in use"
        files = tier.files(action.subject)
        if layout.MANIFEST in files:
            strays = [n for n in files if layout.is_temporary(n) or n.startswith(f"{layout.NOTES}/")]
            tier.delete_files(action.subject, strays)
        else:
            tier.delete_files(action.subject, files)
            tier.tidy(action.subject)
            tier.lift(action.subject, "damage")
    return None
