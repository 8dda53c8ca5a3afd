"""Deletes a copy or its leftover files, after checking that this is still safe."""

from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from tierctl.engine.storage.new_marks import new_mark_names
from tierctl.engine.storage.run import Run
from tierctl.errors import Error, Full, TierError
from tierctl.policies.planning.actions import Delete, Sweep
from tierctl.policies.planning.eviction import eviction_mark
from tierctl.policies.planning.tasks import Postponed
from tierctl.tiers import layout
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.scan import scanned
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import spawn

_NODE_DISK_TIMEOUT = 2.0


def postponed(action: Delete | Sweep, obstacle: str | Error) -> Postponed:
    return Postponed(f'tier "{action.tier}": {action.subject} stays for now: {obstacle}')


class UnderLease:
    """What a deletion reads of the tiers while it holds its lease. Each listing is made once.

    A tier's leases are read before its copies, so that of two deleters that rely on each other's copy, one
    sees the other.
    """

    def __init__(self, tier: Tier, leases: list[Lease]) -> None:
        self._leases = {tier.name: leases}
        self._copies: dict[str, Tier] = {}

    def leases(self, tier: Tier, *folders: str) -> list[Lease]:
        """The live leases of others on these folders."""
        if tier.name not in self._leases:
            self._leases[tier.name] = tier.live_leases()
        return [lease for lease in self._leases[tier.name] if lease.checkpoint in folders]

    def copies(self, tier: Tier) -> Tier:
        """The tier through which to look at copies. It answers from one scan, if the driver has those."""
        if tier.name not in self._copies:
            self.leases(tier)
            self._copies[tier.name] = scanned(tier) or tier
        return self._copies[tier.name]


@contextmanager
def delete_lease(tier: Tier, action: Delete | Sweep) -> Iterator[UnderLease]:
    """Holds a delete lease. Raises Postponed if the copy is in use.

    A failure leaves an expired lease, so that a sweep follows. A postponed deletion has changed nothing, and
    leaves none.
    """
    with ExitStack() as stack:
        try:
            seen = UnderLease(tier, stack.enter_context(tier.holding(action.subject, "delete")))
        except Full as error:  # A tier that is too full for a lease needs the deletion most.
            log.debug("deleting %s without a lease: %s", action.subject, error)
            seen = UnderLease(tier, tier.live_leases())
        is_forced = isinstance(action, Delete) and action.forced
        harmless = ("delete", "damage", "sealed", *(("move", "hold") if is_forced else ()))
        try:
            if any(lease.purpose not in harmless for lease in seen.leases(tier, action.subject)):
                raise postponed(action, "it is in use")
            yield seen
        except Postponed:
            if isinstance(action, Delete):
                stack.close()
            raise


def find_obstacle(run: Run, action: Delete, inventory: Inventory, seen: UnderLease) -> str | None:
    """Returns what has made a deletion unsafe since it was planned. The caller holds the delete lease."""
    tier = run.tiers[action.tier]
    mark_holders = {tier} if tier.driver.per_node else {tier, run.home}
    if any(new_mark_names(holder, inventory) for holder in mark_holders):
        return "the run has new marks"
    if needing := _needing(run, action):
        return f"{needing[0]} may need it"
    for name, id in action.relies_on:
        holder, copy = run.tiers[name], inventory[name].copies.get(id)
        purposes = {lease.purpose for lease in seen.leases(holder, id)}
        if copy and any(lease.purpose == "damage" for lease in seen.leases(holder, *copy.components)):
            purposes.add("damage")
        if not seen.copies(holder).has(id):
            return f'the copy of {id} on "{name}" is gone'
        if "delete" in purposes:
            return f'the copy of {id} on "{name}" is being deleted'
        if "damage" in purposes and not action.forced:  # A forced deletion has read back the parts it needs.
            return f'the copy of {id} on "{name}" is damaged'
    for higher in (run.tiers[name] for name in action.could_repair):
        damage = spawn(partial(higher.damage_in, inventory[higher.name].copies[action.subject]))
        # A node's disk that hangs must not block deletions on the tiers that replace it.
        if higher.driver.per_node and higher is not run.home and not wait([damage], _NODE_DISK_TIMEOUT).done:
            return f'tier "{higher.name}", whose copy it may have to repair, does not answer'
        if damage.result():
            return f'it can repair the copy on "{higher.name}"'
    return None


def erase(run: Run, action: Delete, inventory: Inventory, seen: UnderLease) -> None:
    """Deletes a copy. If another tier still wanted the checkpoint, also records the eviction in a mark.

    The mark is written before the deletion. A failed write is retried afterwards, since the deletion may
    have made room for it. A tier that takes over the checkpoint gets the mark too, so that it keeps its copy.
    """
    tier = run.tiers[action.tier]
    mark = eviction_mark(action, inventory) if action.wanted_by else None
    names = sorted({action.tier, *(name for name, id in action.relies_on if id == action.subject)})
    refusing = [name for name in names if mark and not _add_mark(run.tiers[name], mark)]
    seen.copies(tier).erase(action.subject)
    # Remove the damage lease last, or after a crash a new copy could reuse a damaged file that was left.
    for lease in seen.leases(tier, action.subject):
        if lease.purpose in ("damage", "sealed"):
            tier.remove_lease(lease)
    if mark and [name for name in refusing if not _add_mark(run.tiers[name], mark)] == names:
        others = (run.tiers[name] for name in run.listed(inventory) if name not in names)
        if not any(_add_mark(other, mark) for other in others):
            log.warning("no tier could record that %s was evicted", action.subject)


def sweep(run: Run, action: Sweep) -> None:
    """Deletes what a crash left in a checkpoint's folder. Taking the lease removes the expired ones.

    It deletes only the files that it has listed, since a manifest may not be visible from this node yet.
    """
    tier = run.tiers[action.tier]
    if action.seals:
        _seal_weights_again(tier, action)
        return
    with delete_lease(tier, action) as seen:
        files = tier.files(action.subject)
        if layout.is_component_id(action.subject) and _needing(run, action):
            return  # Even a temporary file may be in use, by the writer of a copy that needs it.
        if layout.MANIFEST in files:
            strays = [n for n in files if layout.is_temporary(n) or n.startswith(f"{layout.NOTES}/")]
            tier.delete_files(action.subject, strays)
        else:
            tier.delete_files(action.subject, files)
            tier.tidy(action.subject)
            for lease in seen.leases(tier, action.subject):
                if lease.purpose in ("damage", "sealed"):
                    tier.remove_lease(lease)


def _seal_weights_again(tier: Tier, action: Sweep) -> None:
    """Writes the manifest that the weights have lost, so that they can outlive their checkpoint."""
    with tier.writing(action.subject):
        if not tier.has(whole := layout.checkpoint_of(action.subject)):
            raise postponed(action, f"{whole} is gone")
        if not tier.has(action.subject):
            tier.seal(tier.manifest(whole).weights_only())


def _needing(run: Run, action: Delete | Sweep) -> list[str]:
    """The copies that may need the component to be deleted. The caller holds the delete lease."""
    if not layout.is_component_id(action.subject):
        return []
    # A listing reads the folders before the leases, and so misses a writer that finishes in between.
    leases = run.tiers[action.tier].live_leases()
    writers = {s.checkpoint for s in leases if s.purpose == "write" and not layout.is_scratch(s.checkpoint)}
    if error := (listing := run.listing(action.tier)).error:
        raise error
    unlisted = writers - listing.with_weights.copies.keys()
    return replace(listing, pending=listing.pending | unlisted).needing(action.subject)


def _add_mark(tier: Tier, mark: Mark) -> bool:
    with ignoring(TierError, doing="recording an eviction"):
        tier.add_mark(mark)
        return True
    return False
