"""Finds the values in which two checkpoints differ, holding only a few blocks of each in memory.

The `control` checkpoint is the one that the script saved when it ran without interruption.
"""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from tierctl.engine.operations.export.foreign import files_of, foreign_weights
from tierctl.engine.state.flatten import converters
from tierctl.engine.state.flatten.tree import MAPPINGS, OBJECTS, SEQUENCES, TENSORS, Node, join, tag_of
from tierctl.engine.state.restore.shard_index import PartRecord, ShardIndex
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Error, UsageError
from tierctl.tiers.blocks import BLOCK
from tierctl.tiers.format.manifest import File
from tierctl.tiers.util.log import ignoring

_CACHED_BLOCKS = 4
_SLAB = 1 << 20
"""How many elements are compared at a time."""
_MAX_WHOLE_READ = 64 << 20
"""The largest bytes value or JSON file that is read whole."""

# The Hugging Face Trainer logs times at these paths, and loss averages that restart after a resume.
_ALWAYS_SKIPPED = ("trainer.state.log_history", "*trainer_state.json.log_history")


@dataclass(frozen=True)
class Tolerance:
    """How much two checkpoints may differ. By default, values must have the same bits.

    `rtol` and `atol` apply to floating-point values only. `skip` has patterns of paths that are not compared.
    """

    rtol: float = 0
    atol: float = 0
    skip: tuple[str, ...] = ()

    def covers(self, path: str) -> bool:
        """Whether the value at `path` is to be compared."""
        names = (*self.skip, *_ALWAYS_SKIPPED)
        return not any(path == name or fnmatchcase(f"{path}.", f"{name}[./]*") for name in names)

    def allows(self, control: Any, other: Any) -> Any:
        """Whether two numbers are within the tolerance; for arrays, element by element."""
        is_set = bool(self.rtol or self.atol)
        with np.errstate(all="ignore"):
            return is_set & np.isclose(other, control, self.rtol, self.atol, equal_nan=True)


@dataclass(frozen=True)
class Difference:
    """One value that differs between the control and the resumed run."""

    step: int
    path: str
    rank: int | None
    index: tuple[int, ...] | None
    """The first element that differs, as an index into the whole tensor, however that was sharded."""
    control: str
    resumed: str

    def __str__(self) -> str:
        index = f"[{', '.join(map(str, self.index))}]" if self.index else ""
        rank = "" if self.rank is None else f" of rank {self.rank}"
        values = f"is {self.resumed}, and {self.control} in the control"
        return f"at step {self.step}, {self.path}{index}{rank} {values}"


@dataclass(frozen=True)
class Elements:
    """A stored tensor, array or file, or one rank's region of a tensor. It is read only when compared."""

    dtype: torch.dtype | np.dtype[Any]
    box: Box
    read: Callable[[int, int], bytes]
    is_replica: bool = False
    """Whether it is stored in another rank's part, and is compared there."""

    @property
    def size(self) -> int:
        return self.box.volume * self.dtype.itemsize

    def slab(self, first: int) -> bytes:
        """The bytes of up to `_SLAB` elements, from the element `first` on."""
        width = self.dtype.itemsize
        return self.read(first * width, min(_SLAB * width, self.size - first * width))

    def numbers(self, data: bytes) -> np.ndarray[Any, Any]:
        """Decodes bytes from `slab` into values that numpy can compare."""
        if isinstance(self.dtype, np.dtype):
            return np.frombuffer(data, self.dtype)
        tensor = torch.frombuffer(bytearray(data), dtype=self.dtype)
        try:
            if self.dtype.is_floating_point or self.dtype.is_complex:
                tensor = tensor.to(torch.complex128 if self.dtype.is_complex else torch.float64)
            return tensor.numpy()
        except (TypeError, RuntimeError):  # A packed dtype, which torch cannot convert.
            return np.frombuffer(data, f"u{self.dtype.itemsize}")

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.box.size)}"


class _Absent:
    """The value of a key that only the other checkpoint has."""

    def __repr__(self) -> str:
        return "absent"


_ABSENT = _Absent()


class Values:
    """Presents a checkpoint as dicts, lists, plain data and Elements, without any of the user's classes."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._index = ShardIndex(reader)
        self._files: dict[str, File] = {}
        self._block = lru_cache(_CACHED_BLOCKS)(self._read_block)

    def part(self, rank: int) -> Any:
        part = self._index.read(rank)
        return self._value(part.record.tree, part)

    def file(self, file: File) -> Elements:
        return Elements(torch.uint8, Box.whole([file.size]), partial(self._read, file, 0))

    def safetensors(self, name: str) -> dict[str, Elements]:
        source = foreign_weights(self._reader, files_of(self._reader), [name.removesuffix(".safetensors")])
        return {s.name: self._whole(s, source.index.file(s.part)) for s in source.table}

    def _value(self, node: Node, part: PartRecord) -> Any:
        if (tag := tag_of(node)) is None:
            return node
        if tag in TENSORS:
            return self._tensor(part.table[node[1]], part)
        if tag in OBJECTS:
            return self._value(node[1], part)
        if tag in SEQUENCES:
            return [self._value(item, part) for item in node[1]]
        if tag in MAPPINGS:
            keys = (self._value(key, part) for key in node[1])
            items = zip(keys, node[2], strict=True)
            return {k if type(k) in (str, int) else repr(k): self._value(item, part) for k, item in items}
        if tag == "array":
            dtype = converters.numpy_dtype(node[2]) if isinstance(node[2], str) else None
            raw = self._tensor(part.table[node[1]], part)
            return raw if dtype is None else replace(raw, dtype=dtype, box=Box.whole(node[3]))
        return _decoded(node[1], self._value(node[2], part))

    def _tensor(self, stored: StoredTensor, part: PartRecord) -> Any:
        """Returns the part's Elements of a tensor. A Shard with other than one box gives a list of them."""
        if stored.sharding is None:
            return self._whole(stored, part.file)
        regions = [self._region(stored, part, box) for box in part.boxes[stored.sharding]]
        return regions[0] if len(regions) == 1 else regions

    def _region(self, stored: StoredTensor, part: PartRecord, box: Box) -> Elements:
        def read(offset: int, size: int) -> bytes:
            (piece,) = self._index.pieces(stored, [(part.number, box)])
            return self._read(self._index.file(piece.part), piece.offset, offset, size)

        return Elements(
            stored.dtype, box, read, is_replica=part.locations[stored.name, box][0] != part.number
        )

    def _whole(self, stored: StoredTensor, file: File) -> Elements:
        return Elements(stored.dtype, Box.whole(stored.shape), partial(self._read, file, stored.offset))

    def _read(self, file: File, base: int, offset: int, size: int) -> bytes:
        self._files[file.name] = file
        start, stop = base + offset, base + offset + size
        blocks = range(start // BLOCK * BLOCK, stop, BLOCK) if size else ()
        return b"".join(self._block(file.name, at)[max(0, start - at) : stop - at] for at in blocks)

    def _read_block(self, name: str, at: int) -> memoryview:
        file = self._files[name]
        return self._reader.read(file, at, min(BLOCK, file.size - at)).data


def _decoded(kind: str, inner: Any) -> Any:
    """Decodes sets, bytes and scalars. Any other kind is compared and shown in its stored form."""
    if kind in ("set", "frozenset"):
        return sorted(inner, key=repr)
    if kind in ("bytes", "bytearray") and isinstance(inner, Elements):
        return inner.read(0, inner.size) if inner.size <= _MAX_WHOLE_READ else inner
    if kind == "numpy scalar" and isinstance(inner[0], str):
        return converters.by_name[kind].decode(inner).item()
    return converters.by_name[kind].decode(inner) if kind in ("float", "bytes", "bytearray") else inner


class Comparison:
    """Compares the values of two checkpoints of one step."""

    def __init__(self, step: int, tolerance: Tolerance) -> None:
        self.count = 0
        """How many values were compared."""
        self._step = step
        self._tolerance = tolerance

    def between(self, control: Any, other: Any, path: str, rank: int | None) -> Iterator[Difference]:
        """Yields a Difference for each value that differs. For a tensor, it names the first such element."""
        if path and not self._tolerance.covers(path):
            return
        if isinstance(control, bytes) and isinstance(other, bytes):
            control, other = _parsed_bytes(control), _parsed_bytes(other)
        if isinstance(control, list) and isinstance(other, list):
            control, other = dict(enumerate(control)), dict(enumerate(other))
        if isinstance(control, dict) and isinstance(other, dict):
            for key in control | other:
                pair = control.get(key, _ABSENT), other.get(key, _ABSENT)
                yield from self.between(*pair, join(path, key), rank)
            return
        self.count += 1
        if isinstance(control, Elements) and isinstance(other, Elements) and repr(control) == repr(other):
            if found := self._first_unequal(control, other):
                yield Difference(self._step, path, rank, *found)
        elif not self._are_equal(control, other):
            yield Difference(self._step, path, rank, None, _shown(control), _shown(other))

    def _are_equal(self, control: Any, other: Any) -> bool:
        if type(control) is not type(other):
            return False
        is_close = isinstance(control, float) and self._tolerance.allows(control, other)
        return is_close or repr(control) == repr(other)

    def _first_unequal(self, control: Elements, other: Elements) -> tuple[tuple[int, ...], str, str] | None:
        """The index and both values of the first element that is outside the tolerance."""
        for first in range(0, 0 if control.is_replica else control.box.volume, _SLAB):
            ours, theirs = control.slab(first), other.slab(first)
            if ours == theirs:
                continue
            unequal = np.frombuffer(ours, np.uint8) != np.frombuffer(theirs, np.uint8)
            unequal = unequal.reshape(-1, control.dtype.itemsize).any(axis=1)
            expected, found = control.numbers(ours), other.numbers(theirs)
            if expected.dtype.kind in "fc":
                unequal &= ~self._tolerance.allows(expected, found)
            if unequal[at := int(unequal.argmax())]:
                within = np.unravel_index(first + at, control.box.size)
                index = tuple(start + int(n) for start, n in zip(control.box.start, within, strict=True))
                return index, _shown(expected[at].item()), _shown(found[at].item())
        return None


def _parsed_bytes(data: bytes) -> Any:
    """Parses bytes that hold JSON, so that parts of it can be named and skipped. Others stay bytes."""
    if data.startswith(b"{"):
        with suppress(ValueError, RecursionError):
            return json.loads(data)
    return Elements(torch.uint8, Box.whole([len(data)]), lambda offset, size: data[offset : offset + size])


def _shown(value: Any) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 80
    return short.repr(value)


def differences(control: Reader, other: Reader, tolerance: Tolerance) -> list[Difference]:
    """The values that differ, in the order in which they were saved."""
    comparison = Comparison(control.checkpoint.step, tolerance)
    found = list(_compare(comparison, control, other))
    if not (found or comparison.count):
        raise UsageError(f"step {control.checkpoint.step} has no value to compare that is not skipped")
    return found


def _compare(comparison: Comparison, control: Reader, other: Reader) -> Iterator[Difference]:
    ours, theirs = Values(control), Values(other)
    count = len(control.checkpoint.parts)
    if _form(control) != _form(other):
        yield Difference(control.checkpoint.step, "the checkpoint", None, None, _form(control), _form(other))
    elif control.checkpoint.kind == "state":
        for rank in range(count):
            yield from comparison.between(ours.part(rank), theirs.part(rank), "", rank if count > 1 else None)
    else:
        files, others = files_of(control), files_of(other)
        for name in files | others:
            pair = _content(ours, files, name), _content(theirs, others, name)
            yield from comparison.between(*pair, "", None)


def _form(reader: Reader) -> str:
    return f"{reader.checkpoint.kind} in {len(reader.checkpoint.parts)} parts"


def _content(values: Values, files: Mapping[str, File], name: str) -> dict[str, Any]:
    """Returns `{name: content}`. A file of an unknown format, or a malformed one, is compared as bytes."""
    if name not in files:
        return {}
    whole = values.file(files[name])
    with ignoring(Error, ValueError, RecursionError, doing=f"parsing {name} for a comparison"):
        if name.endswith(".safetensors"):
            return {name: values.safetensors(name)}
        if name.endswith(".json") and whole.size <= _MAX_WHOLE_READ:
            return {name: json.loads(whole.read(0, whole.size))}
    return {name: whole}
