"""Computes the layout of a part's safetensors file, and describes the tensors stored in one."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, NamedTuple

import numpy as np
import torch

from tierctl._native import CHUNK
from tierctl.engine.state.flatten.converters import dtype_name, torch_dtype
from tierctl.engine.state.flatten.sparse_quantized import QUANTIZED
from tierctl.engine.state.shards.strides import row_major_strides
from tierctl.errors import Corrupt, Mismatch, Unsupported
from tierctl.tiers.blocks import PAGE, chunk_count
from tierctl.tiers.format.limits import MAX_DIMENSIONS, MAX_ELEMENTS
from tierctl.tiers.format.record import are_dense_strides, is_shape
from tierctl.tiers.format.shards import SHARD_SCOPE
from tierctl.tiers.layout import SECTIONS, Section
from tierctl.tiers.util.gc_pause import collector_paused

# Other dtypes are stored as bytes, and the record has the real dtype.
SAFETENSORS_DTYPES = {
    "bool": "BOOL", "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
}  # fmt: skip


class LayoutSpec(NamedTuple):
    """Everything that a layout depends on. Each list has one item for each tensor."""

    paths: list[str]
    dtypes: list[torch.dtype]
    shapes: Sequence[tuple[int, ...]]
    devices: list[torch.device | None]
    """None for a tensor on the host."""
    ties: dict[int, int]
    """For each tensor that is the same as an earlier one, the earlier one's index."""
    absent: frozenset[int] = frozenset()
    """The indices of the tensors that another rank stores."""
    strides: Sequence[tuple[int, ...]] = ()
    sections: bytes = b""
    """The index of each tensor's section in `SECTIONS`. Empty if all are in the rest."""


class SectionRange(NamedTuple):
    """Where one section, which is a safetensors file of its own, lies in a snapshot."""

    name: Section
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


class FileLayout:
    """The header of a safetensors file, and the position of each tensor in it.

    Tensors with wider elements come first. That aligns every tensor, although the format allows no gaps.
    With sections, several such files follow each other, and each begins at a chunk's start.
    """

    @collector_paused()
    def __init__(self, spec: LayoutSpec) -> None:
        self.spec = spec
        paths, dtypes, shapes, devices, ties, absent, strides, sections = spec
        widths = [-dtype.itemsize for dtype in dtypes]
        stored = sorted((i for i in range(len(paths)) if i not in ties), key=widths.__getitem__)
        name_of = dict(zip(stored, _unique_names([paths[index] for index in stored]), strict=True))
        elsewhere = {index: name_of[index] for index in absent if index in name_of}
        stored = [index for index in stored if index not in absent] if absent else stored
        stored = sorted(stored, key=sections.__getitem__) if sections else stored
        names = list(map(name_of.__getitem__, stored))
        form_of = cache(_form_of)  # A model has few distinct shapes, however many tensors it has.
        forms = [form_of(dtypes[index], shapes[index]) for index in stored]

        self.order = np.array(stored, np.int64)
        """The indices of the stored tensors in file order. `offsets` and `sizes` are in that order too."""
        self.sizes = np.array([form.size for form in forms], np.int64)
        self.offsets = np.zeros_like(self.sizes)
        self.sections: list[SectionRange] = []
        self.headers: dict[int, bytes] = {}
        """By their offsets, the bytes that belong to no tensor: each header, with any padding before it."""
        self.size = first = 0
        counts = Counter(map(self.section_of, stored)) if sections and stored else {SECTIONS[-1]: len(stored)}
        for section, count in counts.items():
            own, first = slice(first, first + count), first + count
            self._add_section(section, own, names[own], forms[own])
        self.table: list[Any] = [ties.get(index) for index in range(len(paths))]
        """For the record: each tensor's name, dtype, shape and offset, and whether it was on the host.

        A tied tensor's entry is the index of the earlier tensor that it is tied to. A tensor that another
        rank stores has no offset.
        """
        for index, name, form, offset in zip(stored, names, forms, self.offsets.tolist(), strict=True):
            self.table[index] = name, form.dtype, form.shape, offset, devices[index] is None
        for index, name in elsewhere.items():
            self.table[index] = name, dtype_name(dtypes[index]), shapes[index], None, devices[index] is None
        is_needed = cache(_are_worth_recording)
        self.strides = {str(i): s for i, s in enumerate(strides) if is_needed(shapes[i], s) and i not in ties}
        """For the record: the strides of the dense tensors that are not row-major, by index.

        In the file, every tensor is row-major.
        """

    def section_of(self, index: int) -> Section:
        return SECTIONS[self.spec.sections[index] if self.spec.sections else -1]

    def _add_section(
        self, section: Section, own: slice, names: list[str], forms: list["_TensorForm"]
    ) -> None:
        sizes = self.sizes[own]
        starts = np.cumsum(sizes) - sizes
        header, start = _header(names, forms, starts.tolist()), chunk_count(self.size) * CHUNK
        self.headers[self.size] = bytes(start - self.size) + header
        self.offsets[own] = starts + start + len(header)
        self.sections.append(SectionRange(section, start, len(header) + int(sizes.sum())))
        self.size = self.sections[-1].end


def _are_worth_recording(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return len(shape) > 1 and strides != row_major_strides(shape) and are_dense_strides(shape, strides)


class _TensorForm(NamedTuple):
    """What all tensors of one dtype and shape have in common. `in_header` is their JSON in the header."""

    dtype: str
    shape: tuple[int, ...]
    size: int
    in_header: str


def _form_of(dtype: torch.dtype, shape: tuple[int, ...]) -> _TensorForm:
    if not is_shape(shape):
        raise Unsupported(
            f"a tensor of the shape {list(shape)!s:.100} cannot be saved: the most is {MAX_DIMENSIONS} "
            f"dimensions and {MAX_ELEMENTS} elements"
        )
    name, size = dtype_name(dtype), math.prod(shape) * dtype.itemsize
    code, extents = (SAFETENSORS_DTYPES[name], shape) if name in SAFETENSORS_DTYPES else ("U8", (size,))
    return _TensorForm(name, tuple(shape), size, f'"dtype":"{code}","shape":[{",".join(map(str, extents))}]')


def _unique_names(paths: list[str]) -> list[str]:
    """Returns a unique, valid name for each path.

    Paths can coincide, as for the keys 1 and "1", or be invalid Unicode.
    """
    taken = {"__metadata__": None}
    for path in paths:
        name = path if path.isascii() else path.encode(errors="replace").decode()
        while name in taken:
            name += f"#{len(taken)}"
        taken[name] = None
    return list(taken)[1:]


def _header(names: list[str], forms: list[_TensorForm], starts: list[int]) -> bytes:
    entries = [
        f',{quoted(name)}:{{{form.in_header},"data_offsets":[{start},{start + form.size}]}}'
        for name, form, start in zip(names, forms, starts, strict=True)
    ]
    text = ('{"__metadata__":{"format":"pt"}' + "".join(entries) + "}").encode()
    text += b" " * (-(8 + len(text)) % PAGE)
    return len(text).to_bytes(8, "little") + text


class StoredTensor(NamedTuple):
    """Describes one whole tensor of a checkpoint. Tied tensors share one object."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    size: int
    on_host: bool
    part: int = 0
    sharding: str | None = None
    """JSON of its global shape, scope and placements, or None if it is not distributed.

    For a distributed tensor, a `ShardIndex` finds the pieces. `part` and `offset` describe at most one.
    """
    common: bool = True
    """Whether every rank that restores it gets the same values."""
    number: int = 0
    """Its index in its table."""
    strides: tuple[int, ...] | None = None
    """The strides of the saved tensor or of one of its shards. Empty for row-major; None if not recorded."""

    @property
    def placements(self) -> list[str]:
        """As in `Sharding`. Empty unless it was saved from a DTensor."""
        return json.loads(self.sharding)[2] if self.sharding else []

    @property
    def is_shard(self) -> bool:
        """Whether it was saved from a tierctl.Shard."""
        return f'"{SHARD_SCOPE}' in (self.sharding or "")

    @property
    def scope(self) -> str | None:
        """The name of the group of ranks that together held the whole tensor."""
        return json.loads(self.sharding)[1] if self.sharding else None


def stored_dtype(name: str) -> torch.dtype:
    """Returns the dtype that a record names."""
    try:
        dtype = torch_dtype(name)
    except LookupError as error:
        raise Mismatch(f"the checkpoint cannot be read: {error}; upgrade torch") from None
    if dtype in QUANTIZED:
        raise Corrupt(f"the record gives a plain tensor the dtype {name}")
    return dtype
