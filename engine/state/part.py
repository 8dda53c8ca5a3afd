"""Lays tensors out as one safetensors file, and reads that layout back from a record."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tierctl.engine.state.converters import dtype_name, torch_dtype
from tierctl.errors import Corrupt, Mismatch
from tierctl.tiers.blocks import PAGE

# Other dtypes are stored as bytes; the record has the real one.
SAFETENSORS_DTYPES = {
    "bool": "BOOL", "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
}  # fmt: skip


class Outline(NamedTuple):
    """All that a layout depends on, with one item per tensor in each list."""

    paths: list[str]
    dtypes: list[torch.dtype]
    shapes: Sequence[Sequence[int]]
    devices: list[torch.device | None]
    """None for the host."""
    ties: dict[int, int]
    """For a tensor that is the same as an earlier one, that one's index."""


class Layout:
    """Wider elements come first, so that each tensor is aligned although the format allows no gaps."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        paths, dtypes, shapes, devices, ties = outline
        stored = sorted((i for i in range(len(paths)) if i not in ties), key=lambda i: -dtypes[i].itemsize)
        sizes = [math.prod(shapes[i]) * dtypes[i].itemsize for i in stored]
        entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        starts, names, at = [], [], 0
        for index, size in zip(stored, sizes, strict=True):
            name = paths[index].encode(errors="replace").decode()
            while name in entries:
                name += "'"
            code = SAFETENSORS_DTYPES.get(dtype_name(dtypes[index]))
            shape = list(shapes[index]) if code else [size]
            entries[name] = {"dtype": code or "U8", "shape": shape, "data_offsets": [at, at + size]}
            starts.append(at)
            names.append(name)
            at += size

        self.header = safetensors_header(entries)
        self.size = len(self.header) + at
        self.order = np.array(stored, np.int64)
        """The indices of the stored tensors, in the order of the file, as are `offsets` and `sizes`."""
        self.offsets = np.array(starts, np.int64) + len(self.header)
        self.sizes = np.array(sizes, np.int64)
        self.table: list[Any] = [ties.get(index) for index in range(len(paths))]
        """For the record: each tensor as the fields of `Stored`, or the index of its tie."""
        for index, name, offset in zip(stored, names, self.offsets.tolist(), strict=True):
            self.table[index] = (
                name,
                dtype_name(dtypes[index]),
                tuple(shapes[index]),
                offset,
                devices[index] is None,
            )


def safetensors_header(entries: dict[str, Any]) -> bytes:
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % PAGE)
    return len(text).to_bytes(8, "little") + text


class Stored(NamedTuple):
    """One tensor in a part. Tied tensors are the same Stored."""

    name: str
    dtype_name: str
    shape: tuple[int, ...]
    offset: int
    on_host: bool

    @property
    def dtype(self) -> torch.dtype:
        try:
            return torch_dtype(self.dtype_name)
        except LookupError as error:
            raise Mismatch(f"{self.name}: {error}") from None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_table(table: list[Any], file_size: int) -> list[Stored]:
    """No entry can reach outside the file, or make a reader allocate more than the file holds."""
    found: list[Stored] = []
    total = 0
    for entry in table:
        if type(entry) is int:
            found.append(found[entry])
            continue
        name, dtype, shape, offset, on_host = entry
        stored = Stored(name, dtype, tuple(shape), offset, on_host)
        whole = all(type(number) is int and 0 <= number < 1 << 62 for number in (offset, *shape))
        if not whole or offset + stored.size > file_size or (total := total + stored.size) > file_size:
            raise Corrupt(f"the record puts {name} outside its file")
        found.append(stored)
    return found
