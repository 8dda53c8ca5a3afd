"""Presents a checkpoint in another tool's format to a restore, as a tree and a table of whole tensors."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import Module

from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.rng import RNG
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import Node
from tierctl.engine.state.restore.mismatches import first_few
from tierctl.engine.state.restore.requests import ReadRequest
from tierctl.engine.state.restore.stored_state import StoredTree
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.engine.state.sources.contents import Deferred, SourceTensor, loaded, values_in
from tierctl.engine.state.sources.fitting import Fitting
from tierctl.engine.state.sources.formats import Opened
from tierctl.engine.state.sources.optimizers import SavedOptimizer
from tierctl.engine.state.sources.pairing import Renamed, has_tensors, pair
from tierctl.engine.state.sources.parts import SplitState
from tierctl.engine.state.sources.reading import Region, read_regions
from tierctl.engine.state.sources.steps import STEP_KEYS, step_of
from tierctl.errors import Mismatch, Unsupported
from tierctl.tiers.util.threads import for_each


class Source:
    """One rank's view of a source. It is the `StoredState` that a restore matches and reads."""

    def __init__(self, opened: Opened, *, is_only_rank: bool) -> None:
        self._files, name, self._contents = opened
        self._is_only_rank = is_only_rank
        self._tensors: list[SourceTensor] = []
        self.location = self._files.describe(name)
        """Its path or URL, without any password."""
        self.step = step_of(opened)
        self.bytes_read = 0
        self.conversions: set[tuple[torch.dtype, torch.dtype]] = set()
        """The saved and the live dtype of the weights for which they differ."""

    def modified(self) -> float | None:
        return self._files.modified(self._contents.main_file)

    def tree_for(self, state: Mapping[Any, Any], selection: Selection, renamed: Renamed) -> StoredTree:
        """Returns the source as if tierctl had saved it from a state with the keys of `state`."""
        split = SplitState(state, self._contents.entries)
        entries, absent = pair(self._contents.entries, split.values, renamed, split.kinds)
        entries |= self._implied(split.values, absent)
        keys = {str(key): key for key in split.values}
        live = {key: split.values[keys[name]] for key in entries if (name := renamed(str(key))) in keys}
        if state and not live:
            theirs, ours = (first_few([*map(repr, each)]) or "nothing" for each in (entries, state))
            remedy = "use the source's names, or pass rename="
            raise Mismatch(f"the source {self.location} has {theirs}, and the state has {ours}; {remedy}")
        fitted, fitting = self._fitted(entries, live, selection, renamed)
        values = split.joined(fitted, self.step or 0)
        if selection.has_only:  # A key that the caller has asked for must be there.
            absent = [key for key in absent if key not in state]
        paths = [str(key) for key in absent if key not in entries]
        paths += (path for model in fitting.models for path in model.absent)
        unfit = {path: error for path, error in fitting.unfit.items() if selection.would_touch(path)}
        return StoredTree(*self._tree_and_table(values), [*filter(selection.would_touch, paths)], unfit)

    def read(self, requests: list[ReadRequest], on_overwrite: Callable[[], None]) -> None:
        regions = [Region(self._tensors[r.stored.number], r.box, r.tensor, r.is_live) for r in requests]
        self.bytes_read = read_regions(self._files, regions, on_overwrite)

    def _fitted(
        self, entries: dict[Any, Any], live: dict[Any, Any], selection: Selection, renamed: Renamed
    ) -> tuple[dict[Any, Any], Fitting]:
        """Loads the selected entries, and fits each to its value in `live`, which has the same keys."""
        selected = (key for key in entries if selection.would_touch(renamed(str(key))))
        wanted = {key: entries[key] for key in selected if key in live or selection.has_only}
        deferred = [value for value in values_in(wanted) if isinstance(value, Deferred)]
        for_each(lambda each: each.load(), deferred, self._files.parallelism)
        values = {
            key: loaded(entries[key]) if key in wanted else _tensors_of(entries[key]) for key in entries
        }

        fitting = Fitting(self._files, renamed, is_trainers=self._contents.is_trainers)
        for key, value in live.items():
            # A model that is not selected still names the parameters of an optimizer that is.
            if key in wanted or isinstance(value, Module):
                values[key] = fitting.with_models(values[key], value, str(key))
        for key in filter(wanted.__contains__, live):
            values[key] = fitting.with_optimizers(values[key], live[key], str(key))
        models = [model for model in fitting.models if selection.would_touch(renamed(model.path))]
        self.conversions = fitting.conversions.union(*(model.converted.values() for model in models))
        return values, fitting

    def _implied(self, state: Mapping[Any, Any], absent: list[Any]) -> dict[Any, Any]:
        """Returns values for the live keys that the source has in a place of its own."""
        implied: dict[Any, Any] = {}
        for key in absent:
            if key in STEP_KEYS and type(state[key]) is int and self.step is not None:
                implied[key] = self.step
            elif isinstance(state[key], RNG) and self._contents.rng and self._is_only_rank:
                implied[key] = self._contents.rng
        return implied

    def _tree_and_table(self, values: dict[Any, Any]) -> tuple[Node, list[StoredTensor]]:
        try:
            flat = _FlatSource(values)
        except Unsupported as error:
            raise Unsupported(
                f"the source {self.location} has a value that a state cannot have: {error}"
            ) from None
        self._tensors = [flat.unread.get(i) or SourceTensor.of(each) for i, each in enumerate(flat.tensors)]
        stored: dict[SourceTensor, StoredTensor] = {}
        for number, (path, tensor) in enumerate(zip(flat.paths, self._tensors, strict=True)):
            dtype = tensor.read_as or tensor.dtype
            size = math.prod(tensor.shape) * dtype.itemsize
            stored.setdefault(tensor, StoredTensor(path, dtype, tensor.shape, 0, size, True, number=number))
        return json.loads(json.dumps(flat.tree)), [stored[tensor] for tensor in self._tensors]


def _tensors_of(entry: Any) -> Any:
    """Returns what is known of an entry that is not loaded: its own tensors, which cost no read."""
    if isinstance(entry, dict) and has_tensors(entry):
        return {key: value for key, value in entry.items() if isinstance(value, SourceTensor)}
    return entry if isinstance(entry, SourceTensor) else None


class _FlatSource(FlatState):
    """Splits a source's values as a save splits a state."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self.unread: dict[int, SourceTensor] = {}
        """The source's tensors, by the index of their placeholder in `tensors`."""
        self._placeholder = torch.empty((), device="meta")
        super().__init__(values)

    def _node(self, value: Any, path: str, depth: int) -> Node:
        if isinstance(value, SourceTensor):
            self.unread[index := self.add(self._placeholder, path)] = value
            return "tensor", index
        if isinstance(value, SavedOptimizer):
            node = "optimizer", self._node(value.state_dict, path, depth + 1), value.shapes, ""
            return (*node, value.names) if value.names else node
        return super()._node(value, path, depth)
