"""Matches saved state with a live optimizer, and loads it without converting any value."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tierctl.engine.state.flatten.pipeline_optimizers import is_joined, mapping_of
from tierctl.engine.state.flatten.tree import MAPPINGS, SEQUENCES, Node, join, parameters_of, state_of, tag_of
from tierctl.engine.state.restore.base_matcher import BaseMatcher
from tierctl.engine.state.restore.context import IN_OBJECT, LENIENT, Build, Context, build_all
from tierctl.engine.state.restore.differences import MISSING, OTHER, UNEXPECTED
from tierctl.engine.state.restore.mismatches import as_mismatch, skippable
from tierctl.engine.state.restore.parameter_order import Alignment, in_live_order
from tierctl.engine.state.restore.renaming import REPLACED_SUFFIX
from tierctl.engine.state.restore.resized_state import neutral_value, resized_shapes
from tierctl.engine.state.restore.schedulers import on_schedule
from tierctl.engine.state.restore.unnamed_optimizers import with_inferred_names
from tierctl.engine.state.snapshot.fence import innermost

_ON_HOST = replace(LENIENT, device=torch.device("cpu"))


class _Owner(NamedTuple):
    """A live parameter, with the nodes of its saved group's settings, and its live group."""

    parameter: Tensor
    group: dict[str, Node]
    live_group: dict[str, Any]


def match_optimizer(matcher: BaseMatcher, node: Node, optimizer: Optimizer, path: str) -> Build:
    """Returns the build of the optimizer's state dict.

    A fresh optimizer has no state to fill, so new tensors are created on each parameter's device.
    """
    with as_mismatch(f"{path} failed in state_dict()"):
        live = optimizer.state_dict()
    if tag_of(node) != "optimizer" or len(node) < 5:
        node = with_inferred_names(matcher, node, optimizer, path)
    allow_renamed = matcher.changes.strict and not matcher.is_tentative
    alignment = in_live_order(node, optimizer, matcher.names, path, allow_renamed=allow_renamed)
    _note_differences(matcher, alignment, node, optimizer, path)
    node = alignment.node
    saved = matcher.entries(state_of(node))
    groups = _groups_in(matcher, saved)
    if groups is None:
        if "param_groups" in live:
            raise skippable(f"{path} is an optimizer here, but not in the checkpoint", path)
        matcher.targets.holders.append((path, optimizer))
        return matcher.match(state_of(node), live, path, IN_OBJECT)

    names = [name for group in groups for name in _keys_in(group.get("param_names")) or ()]

    origins = alignment.groups or range(len(groups))
    old_groups = [group for group, origin in zip(groups, origins, strict=True) if origin is not None]
    why = _why_other_sizes(groups, optimizer) or _why_other_class(node, old_groups, optimizer)
    if why := why or _why_reordered(names, optimizer):
        raise skippable(f"{path} {why}", path)
    if alignment.groups:
        matcher.regrouped[id(innermost(optimizer))] = alignment
    owners = {
        number: _Owner(parameter, group, live_group)
        for group, live_group in zip(groups, optimizer.param_groups, strict=True)
        for number, parameter in zip(group["params"][1], live_group["params"], strict=True)
    }
    by_number = matcher.entries(_as_dict(saved["state"]))
    fresh = set(alignment.new)
    resized = _resized_states(matcher, node, owners, by_number, fresh, path)

    def match_state(number: Any, entry: Node, before: Any, inner: str) -> Build:
        if number not in owners:
            return matcher.match(entry, before, inner, LENIENT)
        return _match_state(matcher, entry, before, inner, owners[number], resized.get(number, {}))

    def match_item(key: Any, part: Node, before: Any, inner: str) -> Build:
        if key != "state":
            return matcher.match(part, before, inner, LENIENT)
        own = live.get(key, {})
        states = matcher.children(by_number, own, inner, LENIENT, match_state)
        # A new parameter keeps its live state, since Adagrad creates that in its constructor.
        return lambda: (
            {n: build() for n, build in states.items() if n not in fresh}
            | {number: own[number] for number in fresh if number in own}
        )

    builds = matcher.children(saved, live, path, LENIENT, match_item)

    def build() -> Any:
        state = build_all(builds)
        kept = [state["param_groups"][at] for at, origin in enumerate(origins) if origin is not None]
        for at in (at for at, origin in enumerate(origins) if origin is None):
            state["param_groups"][at] = on_schedule(live["param_groups"][at], kept)
        return state

    return build


def _note_differences(
    matcher: BaseMatcher, alignment: Alignment, saved: Node, optimizer: Optimizer, path: str
) -> None:
    """Notes the parameters that the optimizer has kept, gained and lost."""
    prefix = join(path, "state.")
    matcher.taken += (prefix + name for name in alignment.kept if name)
    if not (alignment.new or alignment.dropped):
        return
    sizes = _why_other_sizes(_groups_in(matcher, matcher.entries(state_of(saved))) or [], optimizer)
    note = partial(matcher.note, holder=path, sizes=sizes or "")
    for name in alignment.new.values():
        note(MISSING, prefix + name, parameter=name)
    for name in alignment.dropped:
        # What a pipeline's stages saved can be restored for some of its layers alone.
        is_wanted = matcher.selection.would_touch(name) or not is_joined(saved)
        if is_wanted and not name.endswith(REPLACED_SUFFIX):
            note(UNEXPECTED, prefix + name, parameter=name)


def _resized_states(
    matcher: BaseMatcher,
    node: Node,
    owners: dict[Any, _Owner],
    states: dict[Any, Node],
    fresh: set[Any],
    path: str,
) -> dict[Any, dict[Any, tuple[int, ...]]]:
    """Returns the new shapes of the state of each parameter that `resize` names.

    Any other parameter of another shape is later added to `fresh`, unless its module reshapes it.
    """
    saved = zip(owners.items(), node[2] if node[0] == "optimizer" else (), strict=False)
    changed = [
        (at, number, parameter, tuple(shape))
        for at, ((number, (parameter, _, _)), shape) in enumerate(saved)
        if shape is not None and not is_lazy(parameter) and tuple(shape) != parameter.shape
    ]
    names = defaultdict(list)
    for name, at in (
        matcher.names.positions([o.parameter for o in owners.values()]).items() if changed else ()
    ):
        names[at].append(name)
    resized, unfit = {}, []
    for at, number, parameter, shape in changed:
        shapes = resized_shapes(
            states.get(number, mapping_of({})), matcher.table, shape, tuple(parameter.shape)
        )
        problem = f"{path} has parameter {at} of shape {list(shape)} in the checkpoint"
        problem += f" and {list(parameter.shape)} here"
        if (
            matcher.can_resize
            and any(map(matcher.changes.resizes, [path, *names[at]]))
            and shapes is not None
        ):
            resized[number] = shapes
        else:
            unfit.append((number, parameter, problem, names[at], shapes is not None))

    def check() -> None:
        for number, parameter, problem, paths, can_follow in unfit:
            if id(parameter) not in matcher.reshaped:
                fresh.add(number)
                _note_other_shape(matcher, path, problem, paths, can_follow=can_follow)

    matcher.after_all(check)
    return resized


def _note_other_shape(
    matcher: BaseMatcher, path: str, problem: str, names: list[str], *, can_follow: bool
) -> None:
    """Notes a parameter whose saved state does not fit. If it is not restored itself, it may start fresh."""
    if names and (can_follow or not any(map(matcher.selection.would_touch, names))):
        matcher.note(MISSING, join(path, f"state.{names[0]}"), problem, holder=path, parameter=names[0])
    else:
        matcher.note(OTHER, path, problem + ("" if can_follow else ", and its state cannot be resized"))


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


def _why_other_sizes(groups: list[dict[str, Node]], optimizer: Optimizer) -> str | None:
    counts = [len(group["params"][1]) for group in groups]
    here = [len(group["params"]) for group in optimizer.param_groups]
    return None if counts == here else f"has groups of {counts} parameters in the checkpoint and {here} here"


def _why_other_class(node: Node, groups: list[dict[str, Node]], optimizer: Optimizer) -> str | None:
    """A class may have been renamed, or a new release may have added settings, but rarely both at once."""
    kind, settings = type(optimizer).__name__, getattr(optimizer, "defaults", {}).keys()
    is_other = node[0] == "optimizer" and node[3] not in (kind, "")
    if is_other and any(settings - group.keys() for group in groups):
        return f"is {node[3]} in the checkpoint and {kind} here"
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
    matcher: BaseMatcher, node: Node, live: Any, path: str, owner: _Owner, shapes: dict[Any, tuple[int, ...]]
) -> Build:
    """Matches the state of one parameter. If that is resized, `shapes` has the new shape of each tensor."""
    parameter, group, live_group = owner
    is_fused = group.get("fused") is True
    context = Context(owned=False, strict=False, device=parameter.device, like=parameter, is_fused=is_fused)
    # Fused and capturable optimizers count steps on the device, and all others on the host.
    counts_on_host = not (is_fused or group.get("capturable") is True)
    if not (shapes or (tag_of(node) == "dict" and counts_on_host)):
        return matcher.match(node, live, path, context)

    def match_entry(key: Any, entry: Node, before: Any, inner: str) -> Build:
        if key in shapes and shapes[key] != (stored := matcher.table[entry[1]]).shape:
            neutral = neutral_value(key, parameter, live_group)
            return matcher.targets.provide_resized(stored, shapes[key], neutral, context)
        return matcher.match(entry, before, inner, _ON_HOST if key == "step" and counts_on_host else context)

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
