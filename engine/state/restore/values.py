"""Matches saved tensors, arrays and converted values with live ones."""

import copy
import io
import math
from argparse import Namespace
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from tierctl.engine.state.flatten import converters, deepspeed, sparse_quantized
from tierctl.engine.state.flatten.converters import Converter
from tierctl.engine.state.flatten.tree import TENSORS, Node, array_bytes, is_plain, tag_of
from tierctl.engine.state.restore.base_matcher import BaseMatcher, as_hashable, require_replaceable
from tierctl.engine.state.restore.context import ABSENT, LENIENT, Build, Context, constant, template_of
from tierctl.engine.state.restore.mismatches import as_mismatch, skippable
from tierctl.engine.state.restore.requests import is_ordinary
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.shards.local import local_tensor
from tierctl.engine.state.shards.shard import Shard
from tierctl.errors import Corrupt, Mismatch

_BYTES = ("bytes", "bytearray")
_NAMESPACES = (Namespace, SimpleNamespace)
_REFILLABLE = (defaultdict, Counter, deque, set, bytearray, io.BytesIO, *_NAMESPACES)


def match_tensor(matcher: BaseMatcher, node: Node, live: Any, path: str, context: Context) -> Build:
    """Fills `live` in a strict context. Otherwise `Targets` chooses between `live` and a new tensor."""
    stored, targets = matcher.table[node[1]], matcher.targets
    if type(live) is Parameter:
        deepspeed.reject_parameter(live, path, Mismatch)
    has_other_shape = live is not ABSENT and is_ordinary(local_tensor(live)) and live.shape != stored.shape
    if live is not ABSENT and (
        context.strict or (has_other_shape and matcher.may_resize(stored, live.shape))
    ):
        matcher.note_taken(path, live)
        if not has_other_shape:
            targets.fill(stored, live, path)
        elif matcher.allows_shape(stored, live.shape, path) or stored.dtype != live.dtype:
            targets.fill_overlap(stored, live, path)
        return constant(live)
    # A tensor that was on the host while others were on an accelerator was put there on purpose.
    device = None if stored.on_host and matcher.has_accelerator_tensors else context.device
    tensor = targets.provide(stored, None if live is ABSENT else live, device, context)
    if node[0] == "tensor":
        return tensor
    kind, requires_grad = (Parameter, node[2]) if node[0] == "parameter" else (Tensor, True)
    if requires_grad and not (stored.dtype.is_floating_point or stored.dtype.is_complex):
        raise Corrupt(f"the record gives {stored.name} gradients, which a {stored.dtype} cannot have")
    return lambda: targets.as_trainable(tensor(), kind, requires_grad=requires_grad)


def match_shard(matcher: BaseMatcher, node: Node, live: Shard, path: str) -> Build:
    """Fills the regions of a live Shard from a saved tensor, however that was divided."""
    if tag_of(node) not in TENSORS:
        raise skippable(f"{path} is a Shard here, but not a tensor in the checkpoint", path)
    stored, shape = matcher.table[node[1]], live.global_shape
    matcher.note_taken(path, live)
    is_padded = live.padded and len(stored.shape) == len(shape) and not matcher.is_to_resize(path)
    is_resized = stored.shape != shape and not is_padded
    is_allowed = not is_resized or matcher.allows_shape(stored, shape, path)
    if stored.dtype != live.dtype:
        raise Mismatch(f"{path} is {stored.dtype} in the checkpoint and {live.dtype} here")
    if not is_allowed:
        return constant(live)
    regions, padding = [], []
    for box, view in live.views():
        saved = box if stored.shape == shape else box.overlap(Box.whole(stored.shape))
        if saved != box:
            if is_padded:
                padding += [view.narrow(axis, n, box.size[axis] - n) for axis, n in enumerate(saved.size)]
            view = view[saved.within(box)]
        regions.append((saved, view))
    matcher.targets.fill_regions(stored, regions, path, is_resized=is_resized)

    def build() -> Shard:
        with torch.inference_mode():
            for view in padding:
                view.zero_()
        return live

    return build


def match_array(matcher: BaseMatcher, node: Node, live: Any, context: Context) -> Build:
    """Fills a live array of the same shape and dtype. Any other live value is replaced."""
    stored, shape = matcher.table[node[1]], tuple(node[3])
    dtype, empty = _array_form(matcher.plain(node[2]), shape, stored.name)
    is_bytes = (stored.dtype, stored.shape) == (torch.uint8, (stored.size,))
    if not is_bytes or dtype.subdtype or math.prod(shape) * dtype.itemsize != stored.size:
        raise Corrupt(f"the record's shape and dtype for the array {stored.name} do not match its bytes")
    fits = isinstance(live, np.ndarray) and (live.dtype, live.shape) == (dtype, shape)
    fits = fits and live.flags.writeable and matcher.may_reuse(live, context)
    tie = id(stored), dtype, shape
    if not fits and tie in matcher.arrays:
        return matcher.arrays[tie]
    in_place = array_bytes(live) if fits and live.flags.c_contiguous else None
    data = matcher.targets.provide(stored, in_place, torch.device("cpu"), LENIENT)

    @cache
    def build() -> Any:
        array = data().numpy().view(dtype).reshape(shape) if empty is None else empty
        if fits and data() is not in_place:
            live[...] = array
        return live if fits else array

    matcher.arrays.setdefault(tie, build)
    return build


def _array_form(description: Any, shape: tuple[int, ...], name: str) -> tuple[np.dtype[Any], Any]:
    """Returns an array's dtype, and the array itself if it has no bytes. numpy decides what is valid."""
    try:
        dtype = converters.numpy_dtype(description)
        # np.empty would widen a zero-length string dtype to one character.
        return dtype, None if math.prod(shape) * dtype.itemsize else np.ndarray(shape, dtype)
    except (TypeError, ValueError, LookupError, OverflowError, SyntaxError) as error:
        raise Corrupt(f"numpy rejects the record's dtype or shape for {name}: {error!s:.200}") from None


def match_converted(matcher: BaseMatcher, node: Node, live: Any, path: str, context: Context) -> Build:
    """Matches a value that a converter encoded. A live container or tensor of that type is filled."""
    _, name, inner, *traits = node
    if matcher.is_new_tree and name.startswith("user:") and name not in converters.by_name:
        return matcher.match(inner, ABSENT, path, context)
    converter = _converter_of(node, path)

    def decode(data: Any) -> Any:
        with as_mismatch(f"{path} cannot be rebuilt"):
            if matcher.is_new_tree and name in ("set", "frozenset"):
                data = map(as_hashable, data)
            elif matcher.is_new_tree and name == "enum" and not converters.loaded_class(data[0], Enum):
                return data[1]
            return converter.decode(data, *traits)

    if name == "dataclass":
        return _match_dataclass(matcher, node, live, path, context)
    if (
        name == "enum"
        and isinstance(live, Enum)
        and (member := _member_like(live, matcher, inner)) is not None
    ):
        return constant(member)
    is_packed = converter is sparse_quantized.PACKED
    same_kind = isinstance(live, Tensor) if is_packed else converters.converter_for(live) is converter
    if not same_kind:
        require_replaceable(live, path, context)
    template = template_of(converter.encode, live) if same_kind and not is_packed else ABSENT
    if is_plain(inner) and not converter.is_container:
        # Decode now, so that a value that cannot be rebuilt fails before anything has changed.
        value = constant(decode(matcher.plain(inner, path)))
    else:
        within = replace(context, owned=False, strict=context.strict and converter.is_container)
        encoded = matcher.match(inner, template, path, within)

        def value() -> Any:
            return decode(encoded())

        if name in _BYTES:  # Bytes that are stored once are decoded once, however many nodes refer to them.
            value = matcher.arrays.setdefault((name, id(matcher.table[inner[1]])), cache(value))

    if same_kind and type(live) in _REFILLABLE and matcher.may_reuse(live, context):
        return lambda: _refill(live, value())
    if not (context.strict and same_kind and isinstance(live, Tensor)):
        return value
    if is_packed:
        require_packed_to_fit(node, live, path)
    return lambda: _overwrite(live, value(), path)


def _match_dataclass(matcher: BaseMatcher, node: Node, live: Any, path: str, context: Context) -> Build:
    """Sets the attributes of a live instance, whose class need not be importable. A frozen one is copied."""
    converter, kind = converters.by_name["dataclass"], ".".join(map(str, node[3:]))
    if tag_of(node[2]) != "dict" or len(node) != 5 or {*map(type, node[2][1])} - {str}:
        raise Corrupt(f"the record does not have {path} in the form of a dataclass")
    within = replace(context, owned=context.owned and not _is_frozen(live))
    if converters.converter_for(live) is not converter or type(live).__name__ != kind.rpartition(".")[2]:
        require_replaceable(live, path, context)
        if not (matcher.is_new_tree or converters.loaded_dataclass(*node[3:])):
            raise skippable(f"{path} is a {kind}; import that, or give the state an instance of it", path)
        content = matcher.match(node[2], ABSENT, path, context)

        def create() -> Any:
            with as_mismatch(f"{path} cannot be rebuilt"):
                return converter.decode(content(), *node[3:])

        return create
    attributes = matcher.match(node[2], converter.encode(live), path, within)
    is_in_place = matcher.may_reuse(live, within)

    def build() -> Any:
        with as_mismatch(f"{path} refused its saved attributes"):
            return converters.with_attributes(live if is_in_place else copy.copy(live), attributes())

    return build


def _is_frozen(instance: Any) -> bool:
    return bool(getattr(getattr(instance, "__dataclass_params__", None), "frozen", False))


def _member_like(live: Enum, matcher: BaseMatcher, inner: Node) -> Enum | None:
    """Returns the saved member from the live one's class, if that has the saved name in any module."""
    with suppress(TypeError, ValueError, LookupError):
        (_, name), value = matcher.plain(inner) if is_plain(inner) else []
        return type(live)(value) if name == type(live).__qualname__ else None
    return None


def require_packed_to_fit(node: Node, live: Tensor, path: str) -> None:
    """Raises unless `live` has the layout, dtype and shape of a saved sparse or quantized tensor."""
    for saved, here in zip(node[3:], sparse_quantized.traits(live), strict=False):
        if saved != here:
            raise Mismatch(f"{path} is {saved} in the checkpoint and {here} here")


def _converter_of(node: Node, path: str) -> Converter:
    """Returns the converter that a node names, after checking that the node has a form it can decode."""
    _, name, inner, *traits = node
    if (converter := converters.by_name.get(name)) is None:
        kind = name.removeprefix("user:")
        raise Mismatch(f"{path} is a {kind}; call tierctl.register for that type first, or skip it")
    # The built-in decoders iterate over their input, and a range or an empty tensor can have any length.
    forms = ("array", None) if name in _BYTES else ("list", "dict", None)
    if not name.startswith("user:") and tag_of(inner) not in forms:
        raise Corrupt(f"the record does not have {path} in the form of a {name}")
    if converter is sparse_quantized.PACKED and len(traits) != 3:
        raise Corrupt(f"the record lacks the layout, dtype or shape of {path}")
    return converter


def _refill(live: Any, value: Any) -> Any:
    """Refills a container in place. The caller may keep adding to it, as to a replay buffer."""
    if type(live) is deque and live.maxlen != value.maxlen:
        return value
    if type(live) is io.BytesIO:
        if live.closed:
            return value
        live.seek(0)
        live.truncate(live.write(value.getbuffer()))
        live.seek(value.tell())
        return live
    if type(live) is defaultdict:
        live.default_factory = value.default_factory
    content, items = (vars(live), vars(value)) if type(live) in _NAMESPACES else (live, value)
    content.clear()
    (content.extend if type(live) in (deque, bytearray) else content.update)(items)
    return live


def _overwrite(live: Tensor, value: Tensor, path: str) -> Tensor:
    with as_mismatch(f"{path} refused its saved value"), torch.no_grad():
        sparse_quantized.resize_for_copy(live, value)
        return live.copy_(value)
