"""Chooses the section of each tensor: the base, the weights or the rest.

The choice of the base only predicts which tensors will stay the same. A wrong one costs storage and never
correctness, since a base is shared only if the digest of its bytes is the same.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tierctl._native import CHUNK
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.parameters import Parameters
from tierctl.engine.state.flatten.selection import is_within
from tierctl.engine.state.flatten.tree import join
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.snapshot.file_layout import FileLayout
from tierctl.policies.config.schema import DEFAULT_WEIGHTS
from tierctl.tiers.format.attachments import ATTACHED
from tierctl.tiers.layout import SECTIONS, Section

_SAVES_TO_DECIDE = 2
"""A frozen parameter leaves the base after this many changes, and any other tensor joins it after this many
saves in a row without one."""
_WORTH_A_NEW_BASE = 0.25
"""Tensors join the base only if they add this fraction to it, since the whole base is then stored again."""


class Split(NamedTuple):
    """The sections of one state's tensors."""

    sections: bytes = b""
    """For each tensor, the index of its section in `SECTIONS`. Empty if all are in the rest."""
    weights: tuple[str, ...] = ()
    """The paths of the weights, as far as this rank has them."""
    description: Mapping[str, Any] = {}
    """The entries that this adds to the record's `state`."""


class _Fingerprint(NamedTuple):
    """A stored tensor's place, and two numbers that change with the checksums of its chunks."""

    offset: int
    size: int
    inner: int
    """Leaves out a large tensor's first and last chunk, which it shares with its neighbours."""
    outer: int


class Splitter:
    """Splits the states of one job. It learns from each save's checksums which tensors change."""

    def __init__(self, *, incremental: bool, weights: Sequence[str] | None) -> None:
        """`weights` are the paths to store apart from the rest, if any."""
        self.is_incremental = incremental
        self._weights = weights
        self._added: set[str] = set()
        """The tensors that are in the base without being frozen parameters."""
        self._removed: set[str] = set()
        """The tensors that have changed in the base, and so stay out of it."""
        self._changes, self._saves_unchanged = Counter[str](), Counter[str]()
        self._fingerprints: dict[str, _Fingerprint] = {}
        self._cached: tuple[object, Split] | None = None

    def split(self, flat: FlatState, parameters: Parameters | None, ties: dict[int, int]) -> Split:
        is_trainable = parameters.is_trainable if parameters and self.is_incremental else {}
        inputs = flat.paths, is_trainable, ties
        if not (self._cached and self._cached[0] == inputs):
            self._cached = inputs, self._split(flat, is_trainable, ties)
        return self._cached[1]

    def resume(self, added: Sequence[str], removed: Sequence[str]) -> None:
        """Takes what the job that saved a restored checkpoint had learnt, so that the base stays the same."""
        if self.is_incremental:
            self._added, self._removed, self._cached = set(added), set(removed), None

    def observe(self, layout: FileLayout, checksums: list[int]) -> None:
        """Compares a save's checksums with those of the save before."""
        if not self.is_incremental:
            return
        previous, self._fingerprints = self._fingerprints, _fingerprints(layout, checksums)
        sections = {layout.spec.paths[index]: layout.section_of(index) for index in layout.order.tolist()}
        current = self._fingerprints
        base_size = sum(each.size for path, each in current.items() if sections[path] == "base")
        compared = [path for path, each in current.items() if previous.get(path, ())[:2] == each[:2]]
        changed = {path for path in compared if previous[path].inner != current[path].inner}
        in_base = [path for path in compared if sections[path] == "base"]
        if changed.isdisjoint(in_base):  # No neighbour explains a change in a first or last chunk.
            changed.update(path for path in in_base if previous[path].outer != current[path].outer)
        unchanged = {}
        for path in compared:
            if path in changed:
                self._note_change(path, sections[path])
            elif self._may_join(path, sections[path]):
                self._saves_unchanged[path] += 1
                if self._saves_unchanged[path] >= _SAVES_TO_DECIDE:
                    unchanged[path] = current[path].size
        if sum(unchanged.values()) >= max(CHUNK, _WORTH_A_NEW_BASE * base_size):
            self._added |= unchanged.keys()
            self._cached = None

    def _note_change(self, path: str, section: Section) -> None:
        self._saves_unchanged.pop(path, None)
        if section == "base":
            self._changes[path] += 1
            if path in self._added or self._changes[path] >= _SAVES_TO_DECIDE:
                self._added.discard(path)
                self._removed.add(path)
                self._cached = None

    def _may_join(self, path: str, section: Section) -> bool:
        """Weights that are kept alone keep their base, so an optimizer's idle state must stay out of it."""
        return path not in self._removed and section == ("weights" if self._weights else "rest")

    def _split(self, flat: FlatState, is_trainable: dict[int, bool], ties: dict[int, int]) -> Split:
        weights = _weights_in(flat, self._weights) if self._weights else ()
        prefixes = (ATTACHED, *(f"{path}." for path in weights)) if weights else ()
        frozen = {flat.paths[index] for index, flag in is_trainable.items() if not flag}
        frozen |= _frozen_shards(flat) if self.is_incremental else set()

        def section_of(index: int, path: str) -> Section:
            # bitsandbytes puts a weight's scales and settings below its path, as "weight.quant_state.x".
            below = path.partition(".weight.")[0] + ".weight"
            is_frozen = (path in frozen or below in frozen) and path not in self._removed
            if (is_frozen or path in self._added) and flat.tensors[index].numel():
                return "base"
            return "weights" if f"{path}.".startswith(prefixes) else "rest"

        sections = bytearray(SECTIONS.index(section_of(*pair)) for pair in enumerate(flat.paths))
        for index, stored in ties.items():
            sections[stored] = min(sections[stored], sections[index])
        learnt = {"added": sorted(self._added), "removed": sorted(self._removed)}
        description = {"base": learnt} if self._added or self._removed else {}
        return Split(bytes(sections), weights, description)


def _frozen_shards(flat: FlatState) -> set[str]:
    """The paths of the Shards that adapters have made of frozen parameters, as DeepSpeed's does."""
    names = {
        without_wrappers(join(join(path, inner) if inner else path, name))
        for path, adapter in zip(flat.adapter_paths, flat.adapters, strict=True)
        for inner, module in adapter.modules().items()
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad
    }
    return {path for path in flat.shards if without_wrappers(path) in names}


def _weights_in(flat: FlatState, wanted: Sequence[str]) -> tuple[str, ...]:
    """The paths of the weights that the state has. For a framework's object, those are only its weights."""
    pairs = zip(flat.adapter_paths, flat.adapters, strict=True)
    in_adapters = {path: inner for path, adapter in pairs if (inner := adapter.all_weights())}

    def narrowed(path: str) -> Iterator[str]:
        for inner in in_adapters.get(path, [""]):
            yield from narrowed(join(path, inner)) if inner else [path]

    keys = set(map(str, flat.state))
    if tuple(wanted) == DEFAULT_WEIGHTS and keys.isdisjoint(wanted):
        wanted = [*in_adapters] or ["state_dict"]  # As Lightning calls them.
    paths = dict.fromkeys(path for each in wanted for path in narrowed(each))
    return tuple(path for path in paths if path in keys or any(is_within(each, path) for each in flat.paths))


def _fingerprints(layout: FileLayout, checksums: list[int]) -> dict[str, _Fingerprint]:
    """The fingerprint of each stored tensor, by its path."""
    starts, ends = layout.offsets, layout.offsets + layout.sizes
    inner, outer = (-(-starts // CHUNK), ends // CHUNK), (starts // CHUNK, -(-ends // CHUNK))
    sums = np.cumsum([0, *checksums], dtype=np.int64)
    ranges = np.where(inner[0] >= inner[1], outer, inner), outer
    columns = starts, layout.sizes, *(sums[end] - sums[first] for first, end in ranges)
    rows = map(_Fingerprint._make, np.stack(columns, axis=1).tolist())
    return dict(zip((layout.spec.paths[index] for index in layout.order.tolist()), rows, strict=True))
