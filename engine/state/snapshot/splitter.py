"""Chooses the section of each tensor: the base, the weights or the rest.

The choice of the base only predicts which tensors will stay the same. A wrong one costs storage and never
correctness, since a base is shared only if the digest of its bytes is the same.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tierctl._native import CHUNK
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.parameters import Parameters
from tierctl.engine.state.flatten.tree import join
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
        self._fingerprints: dict[str, tuple[int, int, int]] = {}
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
        unchanged, base_size = {}, 0
        for path, (offset, size, fingerprint) in self._fingerprints.items():
            base_size += size if sections[path] == "base" else 0
            if previous.get(path, ())[:2] != (offset, size):
                continue
            if previous[path][2] != fingerprint:
                self._note_change(path, sections[path])
            elif self._may_join(path, sections[path]):
                self._saves_unchanged[path] += 1
                if self._saves_unchanged[path] >= _SAVES_TO_DECIDE:
                    unchanged[path] = size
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

        def section_of(index: int, path: str) -> Section:
            is_frozen = is_trainable.get(index) is False and path not in self._removed
            if (is_frozen or path in self._added) and flat.tensors[index].numel():
                return "base"
            return "weights" if f"{path}.".startswith(prefixes) else "rest"

        sections = bytearray(SECTIONS.index(section_of(*pair)) for pair in enumerate(flat.paths))
        for index, stored in ties.items():
            sections[stored] = min(sections[stored], sections[index])
        learnt = {"added": sorted(self._added), "removed": sorted(self._removed)}
        description = {"base": learnt} if self._added or self._removed else {}
        return Split(bytes(sections), weights, description)


def _weights_in(flat: FlatState, wanted: Sequence[str]) -> tuple[str, ...]:
    """The paths of the weights that the state has. For a framework's object, those are only its weights."""
    pairs = zip(flat.adapter_paths, flat.adapters, strict=True)
    in_adapters = {path: join(path, adapter.weights) for path, adapter in pairs if adapter.weights}
    keys = set(map(str, flat.state))
    if tuple(wanted) == DEFAULT_WEIGHTS and keys.isdisjoint(wanted):
        wanted = [*in_adapters] or ["state_dict"]  # As Lightning calls them.
    paths = (in_adapters.get(path, path) for path in wanted)
    return tuple(
        path
        for path in paths
        if path in keys or any(f"{each}.".startswith(f"{path}.") for each in flat.paths)
    )


def _fingerprints(layout: FileLayout, checksums: list[int]) -> dict[str, tuple[int, int, int]]:
    """Each stored tensor's offset and size, and a number that changes with the chunks that it overlaps.

    Outside the base, a large tensor's first and last chunk are left out, since its neighbours may change.
    """
    starts, ends = layout.offsets, layout.offsets + layout.sizes
    inner, outer = (-(-starts // CHUNK), ends // CHUNK), (starts // CHUNK, -(-ends // CHUNK))
    in_base = np.array([layout.section_of(index) == "base" for index in layout.order.tolist()], bool)
    first, end = np.where(in_base | (inner[0] >= inner[1]), outer, inner)
    sums = np.cumsum([0, *checksums], dtype=np.int64)
    rows = zip(starts.tolist(), layout.sizes.tolist(), (sums[end] - sums[first]).tolist(), strict=True)
    return dict(zip((layout.spec.paths[index] for index in layout.order.tolist()), rows, strict=True))
