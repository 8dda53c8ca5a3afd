"""Matches saved tensors, arrays and converted values with live ones."""

import math
from argparse import Namespace
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from tierctl.engine.state.flatten import converters, deepspeed, sparse_quantized
from tierctl.engine.state.flatten.converters import Converter
from tierctl.engine.state.flatten.tree import Node, array_bytes, is_plain, tag_of
from tierctl.engine.state.restore.context import ABSENT, Build, Context, blaming, constant
from tierctl.errors import Corrupt, Mismatch

if TYPE_CHECKING:
    from tierctl.engine.state.restore.matching import Matcher

_NAMESPACES = (Namespace, SimpleNamespace)
_REFILLABLE = (defaultdict, Counter, deque, set, bytearray, *_NAMESPACES)


def match_tensor(matcher: "Matcher", node: Node, live: Any, path: str, context: Context) -> Build:
    stored, targets = matcher.table[node[1]], matcher.targets
    if type(live) is Parameter and (refusal := deepspeed.refusal_of_parameter(live, path)):
        raise Mismatch(refusal)
    if context.strict and live is not ABSENT:
        targets.fill(stored, live, path)
        return constant(live)
    # What lay on the host while the rest lay on an accelerator was put there on purpose.
    device = None if stored.on_host and matcher.has_accelerator_tensors else context.device
    tensor = targets.provide(stored, None if live is ABSENT else live, device, context)
    if node[0] == "tensor":
        return tensor
    kind, requires_grad = (Parameter, node[2]) if node[0] == "parameter" else (Tensor, True)
    if requires_grad and not (stored.dtype.is_floating_point or stored.dtype.is_complex):
        raise Corrupt(f"the record gives {stored.name} gradients, which a {stored.dtype} cannot have")
    return lambda: targets.as_trainable(tensor(), kind, requires_grad=requires_grad)


def match_array(matcher: "Matcher", node: Node, live: Any, context: Context) -> Build:
    """A live array of the same shape and dtype is filled; any other is a placeholder."""
    stored, shape = matcher.table[node[1]], tuple(node[3])
    dtype, empty = _array_form(matcher.plain(node[2]), shape, stored.name)
    is_bytes = (stored.dtype, stored.shape) == (torch.uint8, (stored.size,))
    if not is_bytes or dtype.subdtype or math.prod(shape) * dtype.itemsize != stored.size:
        raise Corrupt(f"the record gives the array {stored.name} another size than its bytes")
    fits = isinstance(live, np.ndarray) and (live.dtype, live.shape) == (dtype, shape)
    fits = fits and live.flags.writeable and matcher.may_reuse(live, context)
    tie = id(stored), dtype, shape
    if not fits and tie in matcher.arrays:
        return matcher.arrays[tie]
    in_place = array_bytes(live) if fits and live.flags.c_contiguous else None
    data = matcher.targets.provide(stored, in_place, torch.device("cpu"))

    @cache
    def build() -> Any:
        array = data().numpy().view(dtype).reshape(shape) if empty is None else empty
        if fits and data() is not in_place:
            live[...] = array
        return live if fits else array

    matcher.arrays.setdefault(tie, build)
    return build


def _array_form(description: Any, shape: tuple[int, ...], name: str) -> tuple[np.dtype[Any], Any]:
    """An array's dtype, and the array itself if it has no bytes. Only numpy knows which of these exist."""
    try:
        dtype = converters.numpy_dtype(description)
        # np.empty would give each string of no length a byte.
        return dtype, None if math.prod(shape) * dtype.itemsize else np.ndarray(shape, dtype)
    except (TypeError, ValueError, LookupError, OverflowError, SyntaxError) as error:
        raise Corrupt(
            f"the record gives the array {name} a form that numpy refuses: {error!s:.200}"
        ) from None


def match_converted(matcher: "Matcher", node: Node, live: Any, path: str, context: Context) -> Build:
    _, name, inner, *traits = node
    converter = converters.by_name.get(name)
    if converter is None:
        kind = name.removeprefix("user:")
        raise Mismatch(f"{path} is a {kind}; call tierctl.register for that type first, or skip it")
    # The built-in decoders iterate over what they get, and a range or an empty tensor can be of any length.
    forms = ("array", None) if name in ("bytes", "bytearray") else ("list", "dict", None)
    if not name.startswith("user:") and tag_of(inner) not in forms:
        raise Corrupt(f"the record does not have {path} in the form of a {name}")
    if converter is sparse_quantized.PACKED and len(traits) != 3:
        raise Corrupt(f"the record lacks the layout, dtype or shape of {path}")

    def decode(data: Any) -> Any:
        with blaming(f"{path} cannot be rebuilt"):
            return converter.decode(data, *traits)

    is_packed = converter is sparse_quantized.PACKED
    same_kind = isinstance(live, Tensor) if is_packed else converters.converter_for(live) is converter
    if not same_kind:
        matcher.require_replaceable(live, path, context)
    template = _template(converter, live) if same_kind and not is_packed else ABSENT
    if is_plain(inner) and not converter.is_container:
        # Decoded now, a value that cannot be rebuilt fails before anything is changed.
        value = constant(decode(matcher.plain(inner, path)))
    else:
        within = replace(context, owned=False, strict=context.strict and converter.is_container)
        encoded = matcher.match(inner, template, path, within)

        def value() -> Any:
            return decode(encoded())

        if name in (
            "bytes",
            "bytearray",
        ):  # What is stored once is in memory once, however often it is named.
            value = matcher.arrays.setdefault((name, id(matcher.table[inner[1]])), cache(value))

    if same_kind and type(live) in _REFILLABLE and matcher.may_reuse(live, context):
        return lambda: _refill(live, value())
    if not (context.strict and same_kind and isinstance(live, Tensor)):
        return value
    if is_packed:
        require_packed_to_fit(matcher, node, live, path)
    return lambda: _overwrite(live, value(), path)


def require_packed_to_fit(matcher: "Matcher", node: Node, live: Tensor, path: str) -> None:
    for saved, here in zip(node[3:], sparse_quantized.traits(live), strict=False):
        if saved != here:
            raise Mismatch(f"{path} is {saved} in the checkpoint and {here} here")


def _template(converter: Converter, live: Any) -> Any:
    """It holds the live value's own tensors and objects, so that these can be filled."""
    with suppress(Exception):  # A placeholder need not be complete.
        return converter.encode(live)
    return ABSENT


def _refill(live: Any, value: Any) -> Any:
    """The caller may hold on to it, as to a replay buffer, and what they add later must be saved."""
    if type(live) is deque and live.maxlen != value.maxlen:
        return value
    if type(live) is defaultdict:
        live.default_factory = value.default_factory
    content, items = (vars(live), vars(value)) if type(live) in _NAMESPACES else (live, value)
    content.clear()
    (content.extend if type(live) in (deque, bytearray) else content.update)(items)
    return live


def _overwrite(live: Tensor, value: Tensor, path: str) -> Tensor:
    with blaming(f"{path} refused its saved value"), torch.no_grad():
        sparse_quantized.make_room(live, value)
        return live.copy_(value)
