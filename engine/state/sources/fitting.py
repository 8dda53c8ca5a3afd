"""Fits the entries of a source to the values of a live state, by walking both."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.tree import as_stateful, join
from tierctl.engine.state.restore.context import template_of
from tierctl.engine.state.shards.shard import Shard
from tierctl.engine.state.sources.contents import SourceTensor, with_items
from tierctl.engine.state.sources.files import Files
from tierctl.engine.state.sources.optimizers import fit_optimizer
from tierctl.engine.state.sources.pairing import Renamed
from tierctl.engine.state.sources.weights import Weights, converted
from tierctl.errors import Mismatch


class Fitting:
    """Fits the models first and the optimizers afterwards, since those refer to the models' parameters."""

    def __init__(self, files: Files, renamed: Renamed, *, is_trainers: bool) -> None:
        self.models: list[Weights] = []
        self.conversions: set[tuple[torch.dtype, torch.dtype]] = set()
        """The saved and the live dtype of the tensors outside `models` for which they differ."""
        self.unfit: dict[str, Mismatch] = {}
        """The errors of the optimizers that could not be fitted, by their present paths."""
        self._files = files
        self._renamed = renamed
        self._is_trainers = is_trainers

    def with_models(self, saved: Any, live: Any, path: str) -> Any:
        """Returns `saved` with everything but its optimizers fitted to `live`."""
        stateful = as_stateful(live)
        if isinstance(saved, SourceTensor):
            fitted = converted(saved, live.dtype) if isinstance(live, Tensor | Shard) else saved
            if fitted is not saved:
                self.conversions.add((saved.dtype, live.dtype))
            return fitted
        if isinstance(stateful, StateAdapter) or isinstance(live, Optimizer):
            return saved
        if isinstance(saved, dict) and (isinstance(live, Module) or _is_state_dict(live)):
            self.models.append(Weights(self._files, path, live, saved, self._renamed))
            return self.models[-1].entries
        if stateful is not None:
            return _as_before_dcp(saved, template_of(stateful.state_dict))
        return _for_each_pair(self.with_models, _as_before_dcp(saved, live), live, path)

    def with_optimizers(self, saved: Any, live: Any, path: str) -> Any:
        if isinstance(live, Optimizer) and isinstance(saved, dict):
            present = self._renamed(path)
            try:
                return fit_optimizer(saved, live, self.models, present, is_trainers=self._is_trainers)
            except Mismatch as error:
                self.unfit[present] = error
                return None
        return _for_each_pair(self.with_optimizers, saved, live, path)


def _is_state_dict(live: Any) -> bool:
    return (
        isinstance(live, Mapping) and bool(live) and all(isinstance(v, Tensor | Shard) for v in live.values())
    )


def _for_each_pair(fit: Callable[[Any, Any, str], Any], saved: Any, live: Any, path: str) -> Any:
    """Applies `fit` to the items that a saved container and a live one both have."""
    if isinstance(saved, dict) and isinstance(live, Mapping):
        return with_items(
            saved, {k: fit(v, live[k], join(path, k)) if k in live else v for k, v in saved.items()}
        )
    if type(saved) in (list, tuple) and isinstance(live, list | tuple):
        items = (fit(v, live[i], join(path, i)) if i < len(live) else v for i, v in enumerate(saved))
        return type(saved)(items)
    return saved


def _as_before_dcp(saved: Any, live: Any) -> Any:
    """Undoes what DCP does to a dict, going by the live one: its keys become text, and an empty one is lost.

    A scheduler's milestones have numbers as keys, for example, and would otherwise never be reached.
    """
    if saved is None and _is_lost(live):
        return live
    if type(saved) is list and isinstance(live, list):
        lost = filter(_is_lost, live[len(saved) :])
        return [*map(_as_before_dcp, saved, live), *saved[len(live) :], *lost]
    if not (isinstance(saved, dict) and isinstance(live, Mapping)):
        return saved
    has_numbers = any(type(key) is int for key in live)
    items = {key: value for key, value in live.items() if _is_lost(value)}
    for key, value in saved.items():
        if has_numbers and str(key).removeprefix("-").isdecimal():
            key = int(key)
        items[key] = value if value is None else _as_before_dcp(value, live.get(key))
    return with_items(saved, items)


def _is_lost(value: Any) -> bool:
    """Whether DCP stores nothing for the value, since it consists of empty dicts."""
    if isinstance(value, dict):
        return all(map(_is_lost, value.values()))
    return isinstance(value, list) and bool(value) and all(map(_is_lost, value))
