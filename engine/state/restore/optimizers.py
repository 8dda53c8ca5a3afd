"""Matches saved state with a live optimizer, and loads it unchanged."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tierctl.engine.state.flatten.tree import MAPPINGS, SEQUENCES, Node, parameters_of, state_of, tag_of
from tierctl.engine.state.restore.context import (
    IN_OBJECT,
    LENIENT,
    Build,
    Context,
    blaming,
    built,
    how_to_skip,
)
from tierctl.engine.state.restore.reordering import fitted
from tierctl.engine.state.snapshot.fence import innermost
from tierctl.errors import Mismatch

if TYPE_CHECKING:
    from tierctl.engine.state.restore.matching import Matcher

_ON_HOST = replace(LENIENT, device=torch.device("cpu"))


def match_optimizer(matcher: "Matcher", node: Node, optimizer: Optimizer, path: str) -> Build:
    """A fresh optimizer has no state to fill, so that is built anew, beside each parameter."""
    with blaming(f"{path} cannot show its state"):
        live = optimizer.state_dict()
    node = fitted(node, optimizer, matcher.names, path, allow_renamed=not matcher.is_tentative)
    saved = matcher.entries(state_of(node))
    groups = _groups_in(matcher, saved)
    if groups is None:
        if "param_groups" in live:
            raise Mismatch(f"{path} is an optimizer here, but not in the checkpoint; {how_to_skip([path])}")
        matcher.targets.holders.append((path, optimizer))
        return matcher.match(state_of(node), live, path, IN_OBJECT)

    numbers = [group["params"][1] for group in groups]
    names = [name for group in groups for name in _keys_in(group.get("param_names")) or ()]

    def refuse_if(why: str | None) -> None:
        if why:
            raise Mismatch(f"{path} {why}; {how_to_skip([path])}")

    refuse_if(_why_unfit(node, groups, numbers, optimizer) or _why_reordered(names, optimizer))
    if node[0] == "optimizer":
        matcher.checks.append(lambda: refuse_if(_why_misshapen(node[2], optimizer, matcher.resized)))
    owners = {
        number: (parameter, group.get("fused") is True, group.get("capturable") is True)
        for group, members, live_group in zip(groups, numbers, optimizer.param_groups, strict=True)
        for number, parameter in zip(members, live_group["params"], strict=True)
    }

    def match_state(number: Any, entry: Node, before: Any, inner: str) -> Build:
        if number not in owners:
            return matcher.match(entry, before, inner, LENIENT)
        return _match_state(matcher, entry, before, inner, *owners[number])

    def match_part(key: Any, part: Node, before: Any, inner: str) -> Build:
        if key != "state":
            return matcher.match(part, before, inner, LENIENT)
        states = matcher.children(
            matcher.entries(_as_dict(part)), live.get(key, {}), inner, LENIENT, match_state
        )
        return lambda: built(states)

    builds = matcher.children(saved, live, path, LENIENT, match_part)
    return lambda: built(builds)


def _groups_in(matcher: "Matcher", saved: dict[Any, Node]) -> list[dict[Any, Node]] | None:
    """The saved parameter groups; None unless the state dict has the form that torch gives it."""
    listed: Node = saved.get("param_groups")
    if tag_of(listed) not in SEQUENCES or any(tag_of(n) not in MAPPINGS for n in listed[1]):
        return None
    groups = list(map(matcher.entries, listed[1]))
    is_complete = all(_keys_in(group.get("params")) is not None for group in groups)
    return groups if is_complete and tag_of(_as_dict(saved.get("state"))) in MAPPINGS else None


def _as_dict(node: Node) -> Node:
    """Some optimizers hand out their `state` as the defaultdict that it is."""
    return node[2] if tag_of(node) == "custom" and node[1] == "defaultdict" else node


def _keys_in(node: Node) -> list[Any] | None:
    """The items of a list of numbers or names."""
    return node[1] if tag_of(node) in SEQUENCES and {*map(type, node[1])} <= {int, str} else None


def _why_unfit(
    node: Node, groups: list[dict[str, Node]], numbers: list[list[int]], optimizer: Optimizer
) -> str | None:
    counts = [len(members) for members in numbers]
    counts_here = [len(group["params"]) for group in optimizer.param_groups]
    if counts != counts_here:
        return f"has groups of {counts} parameters in the checkpoint and {counts_here} here"
    if node[0] != "optimizer":
        return None
    kind = node[3]
    # A class may have been renamed, and a new release may have added settings, but hardly both.
    kind_here, settings = type(optimizer).__name__, getattr(optimizer, "defaults", {}).keys()
    if kind != kind_here and any(settings - group.keys() for group in groups):
        return f"is {kind} in the checkpoint and {kind_here} here"
    return None


def _why_misshapen(shapes: list[list[int] | None], optimizer: Optimizer, resized: set[int]) -> str | None:
    for index, (shape, parameter) in enumerate(zip(shapes, parameters_of(optimizer), strict=False)):
        if shape is None or is_lazy(parameter) or id(parameter) in resized:
            continue
        if shape != (here := list(parameter.shape)):
            return f"has parameter {index} of shape {shape} in the checkpoint and {here} here"
    return None


def _why_reordered(names: list[str], optimizer: Optimizer) -> str | None:
    """Without their module in the state, only parameters that the optimizer was given names for can tell."""
    here = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    if names != here and sorted(map(str, names)) == sorted(here):
        return "has its parameters in another order than in the checkpoint"
    return None


def _match_state(
    matcher: "Matcher",
    node: Node,
    live: Any,
    path: str,
    parameter: Tensor,
    is_fused: bool,
    is_capturable: bool,
) -> Build:
    """The state of one parameter."""
    beside = Context(owned=False, strict=False, device=parameter.device, like=parameter, is_fused=is_fused)
    if tag_of(node) != "dict" or is_fused or is_capturable:  # These count steps on the device.
        return matcher.match(node, live, path, beside)

    def match_entry(key: Any, entry: Node, before: Any, inner: str) -> Build:
        return matcher.match(entry, before, inner, _ON_HOST if key == "step" else beside)

    builds = matcher.children(
        matcher.entries(node), live if isinstance(live, dict) else {}, path, LENIENT, match_entry
    )
    return lambda: built(builds)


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
