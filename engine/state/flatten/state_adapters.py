"""Adapters, which save and restore a training framework's object in its place, and their table."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tierctl.engine.state.flatten.classes import ClassTable

if TYPE_CHECKING:
    from tierctl.engine.state.sources.parts import Parts

_OBJECTS = ClassTable(
    {
        ("accelerate", "Accelerator"): "accelerate:adapter",
        ("deepspeed", "DeepSpeedEngine"): "deepspeed:adapter",
        ("megatron", "MegatronOptimizer"): "megatron:optimizer_adapter",
        ("transformers", "FeatureExtractionMixin"): "pretrained.preprocessors:adapter",
        ("transformers", "ImageProcessingMixin"): "pretrained.preprocessors:adapter",
        ("transformers", "PreTrainedTokenizerBase"): "pretrained.preprocessors:adapter",
        ("transformers", "ProcessorMixin"): "pretrained.preprocessors:adapter",
    }
)
"""For a package and a class: the module of `engine/integrations/` and the function that takes an instance.

The function returns a `StateAdapter`, or None if the object needs none.
"""
_LEAVES = ClassTable(
    {
        ("megatron", "ShardedBase"): "megatron:adapter",
        ("megatron", "LocalNonpersistentObject"): "megatron:adapter",
    }
)
"""Likewise, but the function takes the whole top-level value of the state that contains an instance."""


class StateAdapter(ABC):
    """Presents a framework's object as Shards, plain data and other objects that tierctl can save."""

    weights: str | None = None
    """The path of the model's weights in the state dict. An export or a plain module takes only those."""
    follows_changes = False
    """Whether `strict=False`, `rename` and `resize` apply inside it.

    They do if the state dict holds only live objects that each load their own state. Other adapters keep
    related state, such as master weights, under names of their own.
    """

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Returns the state to save. Raises `Unsupported` if a restore could not be exact."""

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        """Returns the state to fill, and changes nothing. A restore may call it several times.

        `saved` is the saved state with meta tensors of the global shapes. It may be one rank's at first:
        after a `Mismatch`, the restore tries again with that of all ranks. `wanted` tells whether the restore
        selects anything at or below a path of the state dict.
        """
        return self.state_dict()

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> Any:
        """Takes the filled template, on every rank. A result other than None replaces the object."""

    def before_restore(self) -> None:  # noqa: B027
        """Called by each restore whose state has the object, also if the run is new."""

    def after_restore(self, was_read: Callable[[Tensor], bool]) -> None:  # noqa: B027
        """Called once all is loaded, also if the object was not selected.

        `was_read` tells whether the restore has filled any of a contiguous tensor's memory.
        """

    def all_weights(self) -> list[str]:
        """Returns the paths in the state dict of every model's weights, which `keep_weights` keeps."""
        return [self.weights] if self.weights else []

    def modules(self) -> Mapping[str, Module]:
        """Returns the models whose weights are at these paths of the state dict, for their config files."""
        return {}

    def parts(self) -> "Parts | None":
        """Returns the objects that take the entries of a source in another tool's format, if it can."""
        return None

    def optimizers(self) -> Sequence[Optimizer]:
        """Returns the optimizers whose parameters and state change only in a step, for lazy snapshots."""
        return ()

    def written_after_step(self) -> Iterable[Tensor]:
        """Returns other tensors that change only after a step of `optimizers` has begun."""
        return ()


class Preprocessor(StateAdapter):
    """A tokenizer or the like. A save attaches its files for an export, and a restore leaves it as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Does nothing."""


class ByKey(dict[Any, Any]):
    """A dict whose entries are spread over the ranks.

    A restore gives each rank the keys that its live ByKey has, from whichever rank saved them.
    """


@dataclass
class PerRank:
    """State that each rank has for itself. Like `RNG`, it is left as it is at another layout."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def adapter_for(value: Any) -> StateAdapter | None:
    """Returns the adapter of a framework's object, or None for any other value."""
    entry = _OBJECTS.get(type(value))
    return _create(entry, value) if entry else None


def with_adapters(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns a copy of the state, with an adapter for each value that has a framework's objects in it."""
    if not any(package in sys.modules for package, _ in _LEAVES.values):
        return dict(state)
    entries = {key: _entry_within(value, set()) for key, value in state.items()}
    return {key: _create(entry, state[key]) if entry else state[key] for key, entry in entries.items()}


def _entry_within(value: Any, seen: set[int]) -> str | None:
    if not isinstance(value, dict | list | tuple) or isinstance(value, StateAdapter):
        return _LEAVES.get(type(value))
    if id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) is not Tensor and (entry := _entry_within(item, seen)):
                return entry
    return None


def _create(entry: str, value: Any) -> StateAdapter | None:
    module, _, function = entry.partition(":")
    create = getattr(import_module(f"tierctl.engine.integrations.{module}"), function)
    return create(value)  # type: ignore[no-any-return]
