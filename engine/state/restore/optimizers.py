"""Matches saved state with a live optimizer, and loads it without converting any value."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tierctl.engine.state.flatten.tree import MAPPINGS, SEQUENCES, Node, parameters_of, state_of, tag_of
from tierctl.engine.state.restore.base_matcher import BaseMatcher
from tierctl.engine.state.restore.context import IN_OBJECT, LENIENT, Build, Context, build_all
from tierctl.engine.state.restore.mismatches import as_mismatch, skippable
from tierctl.engine.state.restore.parameter_order import in_live_order, stage_of
from tierctl.engine.state.snapshot.fence import innermost

_ON_HOST = replace(LENIENT, device=torch.device("cpu"))


def match_optimizer(matcher: BaseMatcher, node: Node, optimizer: Optimizer, path: str) -> Build:
    """Returns the build of the optimizer's state dict.

    A fresh optimizer has no state to fill, so new tensors are created on each parameter's device.
    """
    with as_mismatch(f"{path} failed in state_dict()"):
        live = optimizer.state_dict()
    if matcher.may_split and (stage := stage_of(node, optimizer, matcher.names, path)):
        matcher.leave_out(node, path)  # That includes this rank's tensors, which it takes below.
        node = stage
    node = in_live_order(node, optimizer, matcher.names, path, allow_renamed=not matcher.is_tentative)
    saved = matcher.entries(state_of(node))
    groups = _groups_in(matcher, saved)
    if groups is None:
        if "param_groups" in live:
            raise skippable(f"{path} is an optimizer here, but not in the checkpoint", path)
        matcher.targets.holders.append((path, optimizer))
        return matcher.match(state_of(node), live, path, IN_OBJECT)

    names = [name for group in groups for name in _keys_in(group.get("param_names")) or ()]

    def refuse_if(why: str | None) -> None:
        if why:
            raise skippable(f"{path} {why}", path)

    refuse_if(_why_incompatible(node, groups, optimizer) or _why_reordered(names, optimizer))
    if node[0] == "optimizer":
        matcher.checks.append(lambda: refuse_if(_why_shapes_differ(node[2], optimizer, matcher.resized)))
    owners = {
        number: (parameter, group)
        for group, live_group in zip(groups, optimizer.param_groups, strict=True)
        for number, parameter in zip(group["params"][1], live_group["params"], strict=True)
    }

    def match_state(number: Any, entry: Node, before: Any, inner: str) -> Build:
        if number not in owners:
            return matcher.match(entry, before, inner, LENIENT)
        return _match_state(matcher, entry, before, inner, *owners[number])

    def match_item(key: Any, part: Node, before: Any, inner: str) -> Build:
        if key != "state":
            return matcher.match(part, before, inner, LENIENT)
        by_number = matcher.entries(_as_dict(part))
        states = matcher.children(by_number, live.get(key, {}), inner, LENIENT, match_state)
        return lambda: build_all(states)

    builds = matcher.children(saved, live, path, LENIENT, match_item)
    return lambda: build_all(builds)


def _groups_in(matcher: BaseMatcher, saved: dict[Any, Node]) -> list[dict[Any, Node]] | None:
    """Returns the saved parameter groups, or None unless the state dict has torch's standard form."""
    listed: Node = saved.get("param_groups")
    if tag_of(listed) not in SEQUENCES or any(tag_of(n) not in MAPPINGS for n in listed[1]):
        return None
    groups = list(map(matcher.entries, listed[1]))
    is_complete = all(_keys_in(group.get("params")) is not None for group in groups)
    return groups if is_complete and tag_of(_as_dict(saved.get("state"))) in MAPPINGS else None


def _as_dict(node: Node) -> Node:
    """Unwraps a defaultdict's node. Some optimizers put their `state` into the state dict as it is."""
    return node[2] if tag_of(node) == "custom" and node[1] == "defaultdict" else node


def _keys_in(node: Node) -> list[Any] | None:
    """Returns the items of a list of numbers or names, or None for any other node."""
    return node[1] if tag_of(node) in SEQUENCES and {*map(type, node[1])} <= {int, str} else None


def _why_incompatible(node: Node, groups: list[dict[str, Node]], optimizer: Optimizer) -> str | None:
    """Describes a difference in the sizes of the groups or in the class of the optimizer, if there is one."""
    counts = [len(group["params"][1]) for group in groups]
    counts_here = [len(group["params"]) for group in optimizer.param_groups]
    if counts != counts_here:
        return f"has groups of {counts} parameters in the checkpoint and {counts_here} here"
    # A class may have been renamed, or a new release may have added settings, but rarely both at once.
    kind, settings = type(optimizer).__name__, getattr(optimizer, "defaults", {}).keys()
    if node[0] == "optimizer" and node[3] != kind and any(settings - group.keys() for group in groups):
        return f"is {node[3]} in the checkpoint and {kind} here"
    return None


def _why_shapes_differ(shapes: list[list[int] | None], optimizer: Optimizer, resized: set[int]) -> str | None:
    for index, (shape, parameter) in enumerate(zip(shapes, parameters_of(optimizer), strict=False)):
        if shape is None or is_lazy(parameter) or id(parameter) in resized:
            continue
        if shape != (here := list(parameter.shape)):
            return f"has parameter {index} of shape {shape} in the checkpoint and {here} here"
    return None


def _why_reordered(names: list[str], optimizer: Optimizer) -> str | None:
    """Describes a difference in the order of the optimizer's `param_names`, if there is one.

    If the state lacks the module, those names are the only way to detect a reordering.
    """
    here = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    if names != here and sorted(map(str, names)) == sorted(here):
        return "has its parameters in another order than in the checkpoint"
    return None


def _match_state(
    matcher: BaseMatcher, node: Node, live: Any, path: str, parameter: Tensor, group: dict[str, Node]
) -> Build:
    """Matches the state of one parameter, whose saved group is `group`."""
    is_fused = group.get("fused") is True
    context = Context(owned=False, strict=False, device=parameter.device, like=parameter, is_fused=is_fused)
    # Fused and capturable optimizers count steps on the device, and all others on the host.
    if tag_of(node) != "dict" or is_fused or group.get("capturable") is True:
        return matcher.match(node, live, path, context)

    def match_entry(key: Any, entry: Node, before: Any, inner: str) -> Build:
        return matcher.match(entry, before, inner, _ON_HOST if key == "step" else context)

    entries = live if isinstance(live, dict) else {}
    builds = matcher.children(matcher.entries(node), entries, path, LENIENT, match_entry)
    return lambda: build_all(builds)


def load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Calls `load_state_dict`, but bypasses its cast, which would round fp32 moments of bf16 parameters."""
    inner = innermost(optimizer)
    if not hasattr(inner, "_optimizer_load_state_dict_pre_hooks"):
        optimizer.load_state_dict(saved)
        return
    withheld: dict[str, Any] = {}

    def withhold_state(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        withheld.update(state_dict)
        return {**state_dict, "state": {}}

    def insert_state(_: Optimizer) -> None:
        numbers = (number for group in withheld["param_groups"] for number in group["params"])
        parameter_of = dict(zip(numbers, parameters_of(inner), strict=True))
        inner.state.update({parameter_of.get(key, key): value for key, value in withheld["state"].items()})

    with (
        inner.register_load_state_dict_pre_hook(withhold_state),
        inner.register_load_state_dict_post_hook(insert_state, prepend=True),
    ):
        optimizer.load_state_dict(saved)
