"""Words the error for a caller that needs more of a checkpoint than the weights that are left of it."""

from tierctl.errors import NotFound
from tierctl.tiers.format.manifest import Manifest


def only_weights_left(weights: Manifest) -> NotFound:
    assert weights.weights
    paths, step = list(weights.weights.paths), weights.step
    return NotFound(
        f"only the weights of step {step} are left ({', '.join(paths)}); read them with "
        f"restore(state, {step}, only={paths}), tierctl.load(policy, {step}, keys={paths}) "
        f'or "tierctl export {step}"'
    )
