"""Fits a source's weights to a live model: their prefixes, their ties and their dtypes."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module

from tierctl.engine.state.flatten.tree import is_dense, join, view_key
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore.context import template_of
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.shards.local import is_dtensor
from tierctl.engine.state.shards.shard import Shard
from tierctl.engine.state.shards.spec import ShardingResolver
from tierctl.engine.state.sources.contents import SourceTensor, with_items
from tierctl.engine.state.sources.files import Files
from tierctl.engine.state.sources.pairing import Renamed
from tierctl.engine.state.sources.peft_names import adapter_weights
from tierctl.engine.state.sources.reading import are_equal

_CONVERTIBLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
"""An 8-bit float means nothing without its scale, and so is never converted."""


class SavedWeight(NamedTuple):
    """The saved path and shape of a weight."""

    path: str
    shape: tuple[int, ...]


class Weights:
    """One live model, which is a module or a dict of tensors, with the source's weights for it."""

    def __init__(self, files: Files, path: str, live: Any, saved: dict[Any, Any], renamed: Renamed) -> None:
        """`path` is the saved path of the weights."""
        self.path = path
        self.converted: dict[int, tuple[torch.dtype, torch.dtype]] = {}
        """The saved and the live dtype of each weight for which they differ, by the live weight's id."""
        self.absent: list[str] = []
        """The present paths of the frozen weights that an adapter's file leaves to its base model."""
        self._files, self._renamed = files, renamed
        self._is_module = isinstance(live, Module)
        state = template_of(live.state_dict) if self._is_module else live
        self._live = {self._bare(k): v for k, v in state.items()} if isinstance(state, Mapping) else {}
        if self._is_module:  # A state dict has detached tensors, which hide the ties of empty shards.
            named = ((self._bare(name), p) for name, p in live.named_parameters(remove_duplicate=False))
            self._live |= {name: parameter for name, parameter in named if name in self._live}
        self._adapter = adapter_weights(live, self._live)
        self._removed = self._added = ""
        self._find_prefix([self._bare(key) for key in saved])
        items = {self.saved_name(key): value for key, value in saved.items()}
        if len(items) != len(saved):  # Two keys differ only in a wrapper's name.
            self.entries = saved
            return
        obsolete = _obsolete_names(live)
        items = {
            name: value
            for name, value in items.items()
            if self._present_name(name) in self._live or not any(re.search(p, str(name)) for p in obsolete)
        }
        self.entries = with_items(saved, self._fitted(items))
        if any(self._bare(key) in self._adapter for key in saved):
            others = self._live.keys() - {*map(self._present_name, self.entries), *self._adapter.values()}
            frozen = (name for name in others if not getattr(self._live[name], "requires_grad", False))
            self.absent = sorted(join(renamed(path), name) for name in frozen)

    def saved_name(self, key: Any) -> Any:
        """Returns the name under which a restore knows the source's key."""
        name = self._bare(key)
        if name in self._adapter and name not in self._live:
            return self._adapter[name]
        return self._added + name.removeprefix(self._removed) if isinstance(name, str) else name

    def live_value(self, name: Any) -> Any:
        """Returns the live value that a saved name goes to, or None."""
        return self._live.get(self._present_name(name))

    def saved_weights(self) -> dict[int, SavedWeight]:
        """Returns what the source has for each live weight, by that one's id and in the live order."""
        saved_as = {self._present_name(name): name for name in self.entries}
        found: dict[int, SavedWeight] = {}
        for name, live in self._live.items():
            if isinstance(saved := self.entries.get(saved_as.get(name)), SourceTensor):
                found.setdefault(id(live), SavedWeight(join(self.path, saved_as[name]), saved.shape))
        return found

    def _present_name(self, name: Any) -> Any:
        if not isinstance(name, str):
            return name
        return self._renamed(join(self.path, name)).removeprefix(f"{self._renamed(self.path)}.")

    def _bare(self, key: Any) -> Any:
        return without_wrappers(key) if self._is_module and isinstance(key, str) else key

    def _find_prefix(self, names: list[Any]) -> None:
        """If no name fits, looks for a module around the model on one side, as a LightningModule is."""
        if {*map(type, [*names, *self._live])} != {str} or self._fits(names):
            return
        options = [(prefix, "") for prefix in _main_prefixes(names)]
        options += [("", prefix) for prefix in _main_prefixes([*self._live])]
        for option in options:
            self._removed, self._added = option
            if self._fits([self.saved_name(name) for name in names]):
                return
        self._removed = self._added = ""

    def _fits(self, names: list[str]) -> bool:
        return any(self._present_name(name) in self._live for name in names)

    def _fitted(self, items: dict[Any, Any]) -> dict[Any, Any]:
        saved_as = {self._present_name(name): name for name in items}
        ties = defaultdict(list)
        for name, value in self._live.items():
            if isinstance(value, Tensor | Shard):
                ties[_identity(value)].append(name)
        for names in ties.values():
            stored = [saved_as[n] for n in names if isinstance(items.get(saved_as.get(n)), SourceTensor)]
            if not stored:
                continue
            first, live = items[stored[0]], self._live[names[0]]
            fitted = converted(first, live.dtype)
            if fitted is not first:
                self.converted[id(live)] = first.dtype, live.dtype
            # safetensors has one name of tied weights, and DCP has a copy under each.
            for name in stored:
                is_copy = self._is_copy(items[name], first, live)
                items[name] = fitted if is_copy else converted(items[name], live.dtype)
            items |= {name: fitted for name in names if name not in saved_as and name not in items}
        return items

    def _is_copy(self, one: SourceTensor, other: SourceTensor, live: Tensor | Shard) -> bool:
        """Whether two saved tensors have the same bytes in the region that this rank holds of `live`."""
        if one is other or (one.dtype, one.shape) != (other.dtype, other.shape):
            return one is other
        box = Box.whole(one.shape)
        is_sharded = isinstance(live, Tensor) and is_dtensor(live) and live.ndim == len(one.shape)
        if is_sharded and (sharding := ShardingResolver().of(cast(Tensor, live))):
            box = box.overlap(sharding.box)
        return are_equal(self._files, one, other, box)


def converted(tensor: SourceTensor, dtype: torch.dtype) -> SourceTensor:
    """Returns `tensor` as one that is read as `dtype`, if both are ordinary floating types."""
    if (tensor.read_as or tensor.dtype) == dtype or not {tensor.dtype, dtype} <= _CONVERTIBLE:
        return tensor
    return replace(tensor, read_as=dtype)


def _obsolete_names(live: Any) -> set[str]:
    """Returns the patterns of the weights that a transformers model once had, and ignores in a file."""
    modules = live.modules() if isinstance(live, Module) else ()
    return {p for each in modules for p in vars(each).get("_keys_to_ignore_on_load_unexpected") or ()}


def _identity(live: Tensor | Shard) -> object:
    """Returns a key that is equal for tied weights."""
    return view_key(live) if type(live) is Tensor and is_dense(live) and live.data_ptr() else id(live)


def _main_prefixes(names: list[str]) -> list[str]:
    """Returns the paths of the modules that contain most of the names, outermost first, each with a dot."""
    counts = Counter(name[: at + 1] for name in names for at, letter in enumerate(name) if letter == ".")
    return sorted((prefix for prefix, count in counts.items() if count > len(names) / 2), key=len)
