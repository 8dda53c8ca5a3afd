"""What the matchers of containers, values and objects have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from tierctl.errors import Mismatch

Build = Callable[[], Any]
"""Called once the tensors are read: loads what must be loaded, and gives the restored value."""

Load = Callable[[Any], object]
"""Hands an object its restored state."""

ABSENT: Any = object()
"""In place of a live value, where the state has none."""


@dataclass(frozen=True)
class Context:
    """How to treat the live values below some path."""

    owned: bool
    """They are the caller's own, as against what some object's `state_dict` handed out."""
    strict: bool
    """A live tensor must receive its saved one, and every live tensor and object must have one."""
    device: torch.device | None = None
    """Where new tensors go."""
    like: torch.Tensor | None = None
    """The parameter whose optimizer state they are. New tensors of its shape are sharded as it is."""
    is_fused: bool = False
    """That optimizer is fused, and needs its state in the memory format of the parameter."""
    in_object: bool = False
    """They are part of an object's state, so that what was a DTensor must become one again."""


OWNED = Context(owned=True, strict=True)
STRICT = Context(owned=False, strict=True)
LENIENT = Context(owned=False, strict=False)
IN_OBJECT = Context(owned=False, strict=False, in_object=True)


def constant(value: Any) -> Build:
    return lambda: value


def built(builds: dict[Any, Build]) -> dict[Any, Any]:
    return {key: build() for key, build in builds.items()}


def template_of(stateful: Any) -> Any:
    """An object's state dict, whose tensors and objects can be filled; or ABSENT."""
    with suppress(Exception):  # An object that has not started may have no state to show.
        return stateful.state_dict()
    return ABSENT


def some(paths: list[str]) -> str:
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5} more" if len(paths) > 5 else "")


def how_to_skip(paths: list[str]) -> str:
    names = ", ".join([*map(repr, paths[:5]), *(["..."] if len(paths) > 5 else [])])
    return f"to go on without, pass skip=[{names}]"


def require_none_absent(paths: list[str]) -> None:
    if paths:
        raise Mismatch(f"the checkpoint has no {some(paths)}; {how_to_skip(paths)}")


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Around the caller's own code, whose failure must not pass for damage to the checkpoint."""
    try:
        yield
    except Mismatch:
        raise
    except Exception as error:
        raise Mismatch(f"{what}: {type(error).__name__}: {error}") from error
