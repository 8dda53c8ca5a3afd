"""Works around what torch's own loading would change."""

from typing import Any

from torch.optim import Optimizer

from tierctl.engine.state.fence import innermost
from tierctl.engine.state.tree import parameters_of

_WRAPPERS = frozenset({"_orig_mod", "module", "_checkpoint_wrapped_module"})


def without_wrappers(key: str) -> str:
    """A module's key without the pieces that torch.compile and DDP add."""
    *modules, leaf = str(key).split(".")
    return ".".join([*(name for name in modules if name not in _WRAPPERS), leaf])


def load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """`load_state_dict`, but without its cast, which would round fp32 moments of bf16 parameters."""
    inner = innermost(optimizer)
    if not hasattr(inner, "_optimizer_load_state_dict_pre_hooks"):
        optimizer.load_state_dict(saved)
        return
    withheld: dict[str, Any] = {}

    def withhold(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        withheld.update(state_dict)
        return {**state_dict, "state": {}}

    def hand_over(_: Optimizer) -> None:
        numbers = (number for group in withheld["param_groups"] for number in group["params"])
        parameter_of = dict(zip(numbers, parameters_of(inner), strict=True))
        inner.state.update({parameter_of.get(key, key): value for key, value in withheld["state"].items()})

    with (
        inner.register_load_state_dict_pre_hook(withhold),
        inner.register_load_state_dict_post_hook(hand_over, prepend=True),
    ):
        optimizer.load_state_dict(saved)
