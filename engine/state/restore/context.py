"""The types and constants that all matchers share."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

Build = Callable[[], Any]
"""Finishes restoring a value and returns it. It is called once the tensors have been read."""

Load = Callable[[Any], object]
"""Loads a restored state dict into an object."""

ABSENT: Any = object()
"""Marks a path at which the live state has no value."""


@dataclass(frozen=True)
class Context:
    """How to treat the live values below some path."""

    owned: bool
    """Whether the values are the caller's own, and not values that some object's `state_dict` returned."""
    strict: bool
    """Whether live tensors must be filled in place, and each live tensor and object must have been saved."""
    device: torch.device | None = None
    """The device for new tensors."""
    like: torch.Tensor | None = None
    """For optimizer state, the parameter that it belongs to. New tensors of its shape are sharded like it."""
    is_fused: bool = False
    """Whether that optimizer is fused, and so needs its state in the parameter's memory format."""
    in_object: bool = False
    """Whether the values are in an object's state, so that a saved DTensor must become a DTensor again."""
    in_adapter: bool = False
    """Whether the values are in an adapter's template, so that a saved Shard is never read whole."""


OWNED = Context(owned=True, strict=True)
STRICT = Context(owned=False, strict=True)
LENIENT = Context(owned=False, strict=False)
IN_OBJECT = Context(owned=False, strict=False, in_object=True)
IN_ADAPTER = Context(owned=False, strict=True, in_object=True, in_adapter=True)


def constant(value: Any) -> Build:
    return lambda: value


def build_all(builds: dict[Any, Build]) -> dict[Any, Any]:
    return {key: build() for key, build in builds.items()}


def template_of(get_state: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `get_state` to get live tensors and objects to restore into. Returns ABSENT if it raises."""
    with suppress(Exception):  # A placeholder, or an object that has not started, may have no state yet.
        return get_state(*arguments)
    return ABSENT
