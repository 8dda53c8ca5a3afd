"""Finds the checkpoints of which only the weights are left, and words the error for needing more of one."""

from collections.abc import Sequence

from tierctl.errors import NotFound
from tierctl.policies.config.schema import Policy
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory


class OnlyWeights(NotFound):
    """A caller needs more of a checkpoint than its weights."""


def weights_left(inventory: Inventory) -> dict[str, Manifest]:
    """The manifests of the weights whose checkpoints have no whole copy, by checkpoint id, oldest first."""
    weights = (each for each in inventory.with_weights.checkpoints.values() if each.is_weights_only)
    return {each.checkpoint_id: each for each in weights if each.checkpoint_id not in inventory.checkpoints}


def is_unfinished_first_save(policy: Policy, inventory: Inventory, weights: Manifest) -> bool:
    """Whether these weights are left by a job that was killed before it had sealed any checkpoint.

    A writer seals the weights just before their checkpoint, unless the tier takes only weights.
    """
    is_first = not weights.line and weights.position.sequence == 1
    has_finished = inventory.marks.is_final(weights.checkpoint_id)
    tiers = map(policy.tier, inventory.with_weights.holders(weights.id))
    return is_first and not has_finished and not any(tier.takes_only_weights for tier in tiers)


def only_weights_left(weights: Manifest, tiers: Sequence[str] = ()) -> OnlyWeights:
    assert weights.weights
    paths, step = list(weights.weights.paths), weights.step
    where = f", on {', '.join(tiers)}" if tiers else ""
    return OnlyWeights(
        f"only the weights of step {step} are left ({', '.join(paths)}){where}; read them with "
        f"restore(state, {step}, only={paths}), tierctl.load(policy, {step}, keys={paths}) "
        f'or "tierctl export {step}"'
    )
