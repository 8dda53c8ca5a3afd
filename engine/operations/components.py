"""Tells the commands what a run's copies share, and which of them are only weights."""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone

from tierctl.engine.storage.run import Run
from tierctl.engine.storage.weights_only import weights_left
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.context import PlanContext, Request
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.weights import context_for_weights
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest, Metrics
from tierctl.tiers.inventory import Inventory, Listing


def all_checkpoints(inventory: Inventory) -> list[Manifest]:
    """Every checkpoint, oldest first. One without a whole copy is given as the manifest of its weights."""
    found = [*inventory.checkpoints.values(), *weights_left(inventory).values()]
    return sorted(found, key=lambda checkpoint: checkpoint.position)


def copies_on(inventory: Inventory, tier: str) -> dict[str, Manifest]:
    """What a tier has of each checkpoint, by the checkpoint's id: a whole copy, or else the weights."""
    both = inventory.with_weights.copies[tier].values()
    return {copy.checkpoint_id: copy for copy in both if copy.is_weights_only} | {**inventory.copies[tier]}


def lineage_with_weights(policy: Policy, inventory: Inventory) -> Lineage:
    """The run's history, in which weights count as their checkpoints. It must not choose a restore."""
    if not weights_left(inventory):
        return Lineage(inventory)
    return context_for_weights(PlanContext(policy, inventory, datetime.now(timezone.utc), Request())).lineage


def metrics_of(inventory: Inventory, checkpoint: Manifest) -> Metrics:
    """The metrics of a checkpoint or of its weights, with later annotations."""
    return inventory.marks.metrics(checkpoint.model_copy(update={"id": checkpoint.checkpoint_id}))


def base_of(copy: Manifest) -> str | None:
    """The id of the base that the copy needs on its tier. A copy in memory needs none."""
    return copy.base.id if copy.base and not copy.joined else None


def bytes_without_base(copy: Manifest) -> int:
    """The space that a copy takes on a tier that has its base already."""
    return copy.footprint - copy.components.get(base_of(copy) or "", 0)


def shared_bytes(copies: Mapping[str, Manifest]) -> dict[str, int]:
    """For each of one tier's `copies_on`, its bytes in a base that another of them needs too."""
    users = Counter(map(base_of, copies.values()))
    bases = ((id, copy, base_of(copy)) for id, copy in copies.items())
    return {id: copy.components[base] if base and users[base] > 1 else 0 for id, copy, base in bases}


def bytes_used(inventory: Inventory, tier: str) -> int:
    """The bytes of a tier's copies, with each component once. It uses receipts for an unlisted tier."""
    copies = copies_on(inventory, tier).values()
    return sum(Listing(copies={copy.id: copy for copy in copies}).folder_sizes.values())


def damaged_copies(inventory: Inventory, tier: str) -> list[Manifest]:
    """Those of a tier's `copies_on` that have known bad bytes, or need a component that is gone."""
    damaged = inventory[tier].with_weights.damaged
    return [copy for copy in copies_on(inventory, tier).values() if copy.id in damaged]


def component_problems(run: Run, inventory: Inventory) -> list[str]:
    """Describes each damaged base and each component that is gone, with the checkpoints that need it."""
    found = []
    for name in run.listed(inventory):
        listing = inventory[name]
        damaged = (lease.checkpoint for lease in listing.leases if lease.purpose == "damage")
        states = dict.fromkeys(filter(layout.is_base_id, damaged), "damaged")
        for component, state in sorted((states | dict.fromkeys(listing.lost_components, "gone")).items()):
            if needing := [copy for copy in damaged_copies(inventory, name) if component in copy.components]:
                where, advice = run.tiers[name].describe(component), 'run "tierctl verify --repair"'
                found.append(f"{where} is {state}, which affects {steps(needing)}; {advice}")
    return found


def steps(checkpoints: Iterable[Manifest]) -> str:
    """Names all their steps, as in "steps 100, 200"."""
    numbers = sorted({checkpoint.step for checkpoint in checkpoints})
    return f"step{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
