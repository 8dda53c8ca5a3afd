"""Matches the optimizer states of a Lightning checkpoint with the live parameters by name."""

from typing import Any

from lightning.pytorch import LightningModule
from torch.optim import LBFGS

from tierctl.engine.state.flatten.names import ModuleMembers
from tierctl.errors import Mismatch

NAMES = "optimizer_parameter_names"
"""The key that holds the result of `parameter_names`, in the stored "resume" and in a loaded checkpoint."""


def parameter_names(module: LightningModule) -> list[list[list[str | None]]]:
    """The parameters' names in each group of each optimizer. A parameter outside the module gets None."""
    names = ModuleMembers().add(module, "").names_by_id()
    return [
        [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
        for optimizer in module.trainer.optimizers
    ]


def match_by_name(checkpoint: dict[str, Any], module: LightningModule) -> None:
    """Reorders each saved parameter group, in place, to match the live group by name.

    torch itself pairs them by position. Parameters whose names the module no longer has keep their relative
    order.
    """
    members = ModuleMembers().add(module, "")
    ids = dict(zip(members.names, map(id, members.parameters), strict=True))
    saved = zip(checkpoint[NAMES], checkpoint["optimizer_states"], module.trainer.optimizers, strict=False)
    for names_by_group, state, optimizer in saved:
        groups = zip(names_by_group, state.get("param_groups", ()), optimizer.param_groups, strict=False)
        for names, group, live in groups:
            if not len(names) == len(group["params"]) == len(live["params"]):
                continue  # torch raises its own error for groups of different sizes.
            positions = {id(parameter): position for position, parameter in enumerate(live["params"])}
            if moved := [name for name in names if name in ids and ids[name] not in positions]:
                raise _mismatch(f"{moved[0]} is not in the same group of the same optimizer as")
            found = {positions[ids[name]]: index for index, name in enumerate(names) if name in ids}
            unmatched = iter(sorted(set(range(len(names))).difference(found.values())))
            order = [
                found[position] if position in found else next(unmatched) for position in range(len(names))
            ]
            if order != sorted(order) and isinstance(optimizer, LBFGS):
                raise _mismatch("LBFGS does not have its parameters in the same order as")
            for key in {"params", "param_names"} & group.keys():
                group[key] = [group[key][index] for index in order]


def _mismatch(what: str) -> Mismatch:
    return Mismatch(
        f"{what} in the checkpoint; to match the optimizer's state by position, "
        f'call checkpoint.pop("{NAMES}") in on_load_checkpoint'
    )
