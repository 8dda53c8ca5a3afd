"""Matches saved state with live objects that have a `load_state_dict`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from tierctl.engine.state.flatten import deepspeed
from tierctl.engine.state.flatten.adapters import Adapter, generator_kind, new_generator
from tierctl.engine.state.flatten.rng import RNG
from tierctl.engine.state.flatten.state_adapters import PerRank, StateAdapter
from tierctl.engine.state.flatten.tree import (
    MAPPINGS,
    OBJECTS,
    Node,
    as_stateful,
    has_memory,
    is_by_key,
    is_dense,
    leaves,
    state_of,
    tag_of,
    weights_in,
)
from tierctl.engine.state.restore.base_matcher import BaseMatcher
from tierctl.engine.state.restore.context import (
    ABSENT,
    IN_OBJECT,
    LENIENT,
    Build,
    Context,
    constant,
    template_of,
)
from tierctl.engine.state.restore.mismatches import as_mismatch, skippable
from tierctl.engine.state.restore.modules import match_module
from tierctl.engine.state.restore.optimizers import load_optimizer, match_optimizer
from tierctl.engine.state.restore.schedulers import regrouped
from tierctl.engine.state.restore.state_adapters import match_adapter
from tierctl.engine.state.restore.zero import as_ordinary, as_zero, group_count
from tierctl.engine.state.snapshot.fence import innermost
from tierctl.errors import Mismatch


def match_object(matcher: BaseMatcher, node: Node, live: Any, path: str, context: Context) -> Build:
    """Returns a build that loads the saved state into `live`, and returns `live`."""
    deepspeed.reject_optimizer(live, path, Mismatch)
    stateful = as_stateful(live)
    if isinstance(stateful, StateAdapter):
        return match_adapter(matcher, node, stateful, live, path)
    if isinstance(live, Module):
        node = weights_in(node)
    elif isinstance(stateful, Optimizer):
        node = as_ordinary(node)
    elif type(stateful) is Adapter and stateful.is_zero:
        node = as_zero(node)
        if group_count(node) not in (None, len(live.param_groups)):
            raise skippable(f"{path} has another number of groups than in the checkpoint", path)
    generator = generator_kind(stateful)
    if not _can_load(stateful, node):
        kind = generator or type(live).__name__
        raise skippable(f"{path} is a {kind} here, but not in the checkpoint", path)
    if isinstance(live, Module):
        state, load = match_module(matcher, state_of(node), live, path)
    elif isinstance(stateful, Optimizer):
        state, load = match_optimizer(matcher, node, live, path), partial(load_optimizer, live)
    else:
        template = template_of(stateful.state_dict)
        matcher.targets.holders.append((path, live))
        state = matcher.match(state_of(node), template, path, IN_OBJECT)
        load = partial(_load, matcher, stateful, template)

    def build() -> Any:
        saved = state()
        with as_mismatch(f"{path} refused its saved state"):
            load(saved)
        return live

    # Generators are restored last, since loading a data loader may draw random numbers. The exception is a
    # generator in another object's state dict, which that object expects to get back restored.
    if isinstance(live, RNG | PerRank) or (generator and context.strict):
        matcher.final_builds.append(build)
        return constant(live)
    return build


def match_new_generator(matcher: BaseMatcher, node: Node, path: str) -> Build:
    """Creates a generator for a saved one. If it cannot be created on the host, its state is returned."""
    generator = new_generator(node[2])
    if generator is None:
        return matcher.match(state_of(node), ABSENT, path, LENIENT)
    return match_object(matcher, node, generator, path, LENIENT)


def _can_load(stateful: Any, node: Node) -> bool:
    """Whether the node is of a kind that `stateful` can load. A plain dict can serve as its state dict."""
    if generator_kind(stateful) or tag_of(node) == "generator":
        return tag_of(node) == "generator" and generator_kind(stateful) == node[2]
    if tag_of(state_of(node)) in MAPPINGS:
        return True
    return (tag_of(node) in OBJECTS or is_by_key(node)) and not isinstance(stateful, Module | Optimizer)


def _load(matcher: BaseMatcher, stateful: Any, template: Any, state: Any) -> None:
    """Calls `load_state_dict`, and raises if that has changed the tensors passed to it.

    `state` contains the object's own large tensors, which the restore has filled in place. An object that
    cleared its tensors before copying from `state` would lose the restored values.
    """
    own = {id(value) for value in leaves(template) if type(value) in (Tensor, Parameter) and is_dense(value)}
    reused = [value.detach() for value in leaves(state) if id(value) in own] if own else []
    samples = list(map(_sample, reused))
    is_loader = isinstance(stateful, DataLoader)
    if matcher.regrouped:  # Accelerate wraps a scheduler, and its optimizer too.
        optimizer = innermost(getattr(getattr(stateful, "scheduler", stateful), "optimizer", None))
        if alignment := matcher.regrouped.get(id(optimizer)):
            state = regrouped(state, template, alignment)
    stateful.load_state_dict(state)
    if is_loader:
        # Start the loader's iterator now. Starting it at the next iter() would draw from the restored RNG.
        template_of(stateful.state_dict)
    if any(_sample(tensor) not in (sample, None) for tensor, sample in zip(reused, samples, strict=True)):
        raise ValueError(
            "its load_state_dict overwrites the tensors that its state_dict returns; return clones"
        )


def _sample(tensor: Tensor) -> list[int] | None:
    """Returns a few hundred of a tensor's bytes, or None if its memory cannot be viewed as plain bytes.

    The step is odd, to cover every byte position in an element.
    """
    if not (has_memory(tensor) and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return None
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)[:: tensor.nbytes // 256 | 1].tolist()
