"""Matches saved state with live objects, which load it themselves."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from tierctl.engine.state.flatten import deepspeed
from tierctl.engine.state.flatten.rng import RNG, Generator, new_generator
from tierctl.engine.state.flatten.tree import (
    MAPPINGS,
    OBJECTS,
    Node,
    as_stateful,
    has_memory,
    is_dense,
    leaves,
    state_of,
    tag_of,
)
from tierctl.engine.state.restore.context import (
    ABSENT,
    IN_OBJECT,
    LENIENT,
    Build,
    Context,
    Load,
    blaming,
    constant,
    how_to_skip,
    template_of,
)
from tierctl.engine.state.restore.modules import match_module
from tierctl.engine.state.restore.optimizers import load_optimizer, match_optimizer
from tierctl.errors import Mismatch

if TYPE_CHECKING:
    from tierctl.engine.state.restore.matching import Matcher


def match_object(matcher: "Matcher", node: Node, live: Any, path: str, context: Context) -> Build:
    stateful = as_stateful(live)
    if refusal := deepspeed.refusal_of_object(live, path):
        raise Mismatch(refusal)
    if not _can_load(stateful, node):
        kind = stateful.kind if isinstance(stateful, Generator) else type(live).__name__
        raise Mismatch(f"{path} is a {kind} here, but not in the checkpoint; {how_to_skip([path])}")
    load: Load
    if isinstance(live, Module):
        state, load = match_module(matcher, state_of(node), live, path)
    elif isinstance(stateful, Optimizer):
        state, load = match_optimizer(matcher, node, live, path), partial(load_optimizer, live)
    else:
        template = template_of(stateful)
        matcher.targets.holders.append((path, live))
        state = matcher.match(state_of(node), template, path, IN_OBJECT)
        load = partial(_load, stateful, template)

    def build() -> Any:
        saved = state()
        with blaming(f"{path} refused its saved state"):
            load(saved)
        return live

    # Loading a data loader may draw random numbers. But an object that hands out a generator of its
    # own expects to get it back restored.
    if isinstance(live, RNG) or (isinstance(stateful, Generator) and context.strict):
        matcher.load_last(build)
        return constant(live)
    return build


def match_new_generator(matcher: "Matcher", node: Node, path: str) -> Build:
    """One that cannot be made on the host comes back as its state."""
    generator = new_generator(node[2])
    if generator is None:
        return matcher.match(state_of(node), ABSENT, path, LENIENT)
    return match_object(matcher, node, generator, path, LENIENT)


def _can_load(stateful: Any, node: Node) -> bool:
    """A state dict that was saved as a plain dict is as good as its object."""
    if isinstance(stateful, Generator) or tag_of(node) == "generator":
        return tag_of(node) == "generator" and isinstance(stateful, Generator) and stateful.kind == node[2]
    if tag_of(state_of(node)) in MAPPINGS:
        return True
    return tag_of(node) in OBJECTS and not isinstance(stateful, Module | Optimizer)


def _load(stateful: Any, template: Any, state: Any) -> None:
    """An object gets its own large tensors back, filled. Clearing them before it copies would lose all."""
    own = {id(value) for value in leaves(template) if type(value) in (Tensor, Parameter) and is_dense(value)}
    lent = [value.detach() for value in leaves(state) if id(value) in own] if own else []
    samples = list(map(_sample, lent))
    stateful.load_state_dict(state)
    if isinstance(stateful, DataLoader):
        # This starts its iterator now. The next iter() would, and draw a seed from the restored RNG.
        template_of(stateful)
    if any(_sample(tensor) not in (sample, None) for tensor, sample in zip(lent, samples, strict=True)):
        raise ValueError("its load_state_dict overwrites what its state_dict hands out; hand out clones")


def _sample(tensor: Tensor) -> list[int] | None:
    """A few hundred of its bytes. The step is odd, so that they come from all places in an element."""
    if not (has_memory(tensor) and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return None
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)[:: tensor.nbytes // 256 | 1].tolist()
