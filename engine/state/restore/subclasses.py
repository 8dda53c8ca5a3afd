"""Matches a saved tensor subclass with a live one, or rebuilds it if its class is imported."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tierctl.engine.state.flatten.converters import loaded_class
from tierctl.engine.state.flatten.subclasses import METADATA, SubclassTraits
from tierctl.engine.state.flatten.tree import Node, is_plain, join, tag_of
from tierctl.engine.state.restore.base_matcher import BaseMatcher, require_replaceable
from tierctl.engine.state.restore.context import ABSENT, STRICT, Build, Context, build_all
from tierctl.engine.state.restore.mismatches import as_mismatch, skippable
from tierctl.engine.state.shards.local import is_wrapper, local_tensor, parts_of
from tierctl.engine.state.shards.new_dtensors import distributed_like
from tierctl.engine.state.shards.spec import place_in_mesh
from tierctl.errors import Corrupt


def match_subclass(matcher: BaseMatcher, node: Node, live: Any, path: str, context: Context) -> Build:
    """Fills the inner tensors of a live subclass that fits. Otherwise a lenient context gets a new one."""
    traits = SubclassTraits.parse(node[3:])
    if traits is None or tag_of(node[2]) != "dict":
        raise Corrupt(f"the record does not have {path} in the form of a tensor subclass")
    saved = matcher.entries(node[2])
    metadata = saved.pop(METADATA, ABSENT)
    metadata = metadata if is_plain(metadata) else ABSENT
    if isinstance(live, Tensor):
        why = f"is a {traits.name} in the checkpoint, but not here"
        if parts := is_wrapper(local := local_tensor(live)) and parts_of(local):
            if saved.keys() != parts.tensors.keys():
                why = f"has the inner tensors {list(saved)} in the checkpoint and {list(parts.tensors)} here"
            if difference := traits.difference_from(SubclassTraits.of(live, local, parts)):
                why = difference
            elif saved.keys() == parts.tensors.keys():
                builds = matcher.children(saved, parts.tensors, path, STRICT)
                return lambda: (build_all(builds), live)[1]
        if context.strict:
            raise skippable(f"{path} {why}", path)
    require_replaceable(live, path, context)
    return _match_new(matcher, traits, saved, metadata, path, context)


def _match_new(
    matcher: BaseMatcher,
    traits: SubclassTraits,
    saved: dict[Any, Node],
    metadata: Node,
    path: str,
    context: Context,
) -> Build:
    """Rebuilds a subclass, as for a fresh optimizer. Failing that, a new tree gets its inner tensors."""
    kind = loaded_class([traits.module, traits.name], Tensor)
    can_rebuild = hasattr(kind, "__tensor_unflatten__") and metadata is not ABSENT
    like = context.like if context.like is not None and list(context.like.shape) == traits.shape else None
    if not matcher.is_new_tree:
        if not can_rebuild:
            need = "give the state such a tensor" if metadata is ABSENT else f"import {traits.module}"
            raise skippable(f"{path} is a {traits.name}; {need} first", path)
        if traits.place != ("" if like is None else place_in_mesh(like)):
            raise skippable(f"{path} {traits.other_layout()}", path)
    within = Context(owned=False, strict=False, device=context.device)
    builds = {name: matcher.match(item, ABSENT, join(path, name), within) for name, item in saved.items()}
    if not can_rebuild:
        return lambda: build_all(builds)
    settings = matcher.plain(metadata, path)

    def build() -> Tensor:
        with as_mismatch(f"{path} cannot be rebuilt"), torch.inference_mode(False):
            size, strides = torch.Size(traits.local_shape), tuple(traits.local_strides)
            tensor: Tensor = kind.__tensor_unflatten__(build_all(builds), settings, size, strides)
            tensor = tensor if like is None else distributed_like(like, tensor)
            if traits.is_parameter:
                return Parameter(tensor, traits.requires_grad)
            return tensor.requires_grad_() if traits.requires_grad else tensor

    return build
