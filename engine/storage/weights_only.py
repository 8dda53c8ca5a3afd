"""Finds the checkpoints of which only the weights are left, and words the error for needing more of one."""

from collections.abc import Sequence

from tierctl.errors import NotFound
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory


def weights_left(inventory: Inventory) -> dict[str, Manifest]:
    """The manifests of the weights whose checkpoints have no whole copy, by checkpoint id, oldest first."""
    weights = (each for each in inventory.with_weights.checkpoints.values() if each.is_weights_only)
    return {each.checkpoint_id: each for each in weights if each.checkpoint_id not in inventory.checkpoints}


def only_weights_left(weights: Manifest, tiers: Sequence[str] = ()) -> NotFound:
    assert weights.weights
    paths, step = list(weights.weights.paths), weights.step
    where = f", on {', '.join(tiers)}" if tiers else ""
    return NotFound(
        f"only the weights of step {step} are left ({', '.join(paths)}){where}; read them with "
        f"restore(state, {step}, only={paths}), tierctl.load(policy, {step}, keys={paths}) "
        f'or "tierctl export {step}"'
    )
