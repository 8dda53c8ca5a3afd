"""Fits a source's weights to a live model: their prefixes, their ties and their dtypes."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tierctl.engine.state.flatten.tree import have_same_bytes, is_dense, join
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore.context import template_of
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.shards.shard import Shard
from tierctl.engine.state.snapshot.ties import view_key
from tierctl.engine.state.sources.contents import SourceTensor, with_items
from tierctl.engine.state.sources.files import Files
from tierctl.engine.state.sources.pairing import Renamed
from tierctl.engine.state.sources.reading import read_box

_CONVERTIBLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
"""An 8-bit float means nothing without its scale, and so is never converted."""
_SAMPLED_ROWS = 16


class Weights:
    """One live model, which is a module or a dict of tensors, with the source's weights for it."""

    def __init__(self, files: Files, path: str, live: Any, saved: dict[Any, Any], renamed: Renamed) -> None:
        """`path` is the saved path of the weights."""
        self.path = path
        self.converted: dict[int, tuple[torch.dtype, torch.dtype]] = {}
        """The saved and the live dtype of each weight for which they differ, by the live weight's id."""
        self._files, self._renamed = files, renamed
        self._is_module = isinstance(live, Module)
        state = template_of(live.state_dict) if self._is_module else live
        self._live = {self._bare(k): v for k, v in state.items()} if isinstance(state, Mapping) else {}
        if self._is_module:  # A state dict has detached tensors, which hide the ties of empty shards.
            named = ((self._bare(name), p) for name, p in live.named_parameters(remove_duplicate=False))
            self._live |= {name: parameter for name, parameter in named if name in self._live}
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

    def saved_name(self, key: Any) -> Any:
        """Returns the name under which a restore knows the source's key."""
        name = self._bare(key)
        return self._added + name.removeprefix(self._removed) if isinstance(name, str) else name

    def live_value(self, name: Any) -> Any:
        """Returns the live value that a saved name goes to, or None."""
        return self._live.get(self._present_name(name))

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
            items |= {name: fitted for name in stored if self._are_equal(items[name], first)}
            items |= {name: fitted for name in names if name not in saved_as and name not in items}
        return items

    def _are_equal(self, one: SourceTensor, other: SourceTensor) -> bool:
        """Compares some rows at the start, in the middle and at the end, since every rank reads them."""
        if one is other or (one.dtype, one.shape) != (other.dtype, other.shape):
            return one is other
        boxes = {whole := Box.whole(one.shape)}
        if one.shape and (rows := one.shape[0]) > _SAMPLED_ROWS:
            starts = (0, (rows - _SAMPLED_ROWS) // 2, rows - _SAMPLED_ROWS)
            boxes = {Box((row, *whole.start[1:]), (_SAMPLED_ROWS, *whole.size[1:])) for row in starts}
        return all(have_same_bytes(*(read_box(self._files, t, box) for t in (one, other))) for box in boxes)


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
