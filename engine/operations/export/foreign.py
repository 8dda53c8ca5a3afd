"""Finds the tensors in the safetensors files of a checkpoint that is another tool's folder.

Pickle files in the folder are never read.
"""

import json
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tierctl._native import CHUNK
from tierctl.engine.operations.export.source import Source
from tierctl.engine.state.flatten.converters import torch_dtype
from tierctl.engine.state.restore.mismatches import first_few
from tierctl.engine.state.restore.shard_index import ShardIndex
from tierctl.engine.state.snapshot.file_layout import SAFETENSORS_DTYPES, StoredTensor
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Error, UsageError
from tierctl.tiers import layout
from tierctl.tiers.blocks import chunk_count
from tierctl.tiers.format.manifest import File
from tierctl.tiers.format.record import is_shape

_SINGLE, _INDEX = ".safetensors", ".safetensors.index.json"
_MAX_JSON_SIZE = 100_000_000
"""The limit that safetensors puts on a header."""
_DTYPES = {code: name for name, code in SAFETENSORS_DTYPES.items()}


class _Files(ShardIndex):
    """A ShardIndex in which each safetensors file takes the place of a rank's part."""

    def __init__(self, reader: Reader, files: Sequence[File]) -> None:
        super().__init__(reader)
        self._listed = files

    def file(self, part: int) -> File:
        return self._listed[part]


def files_of(reader: Reader) -> dict[str, File]:
    """The checkpoint's files, by the names that they had in the folder."""
    return {f.name.removeprefix(f"{layout.FILES}/"): f for record in reader.records() for f in record.files}


def foreign_weights(reader: Reader, found: Mapping[str, File], keys: Sequence[str]) -> Source:
    """The tensors of each KEY.safetensors, or of the shards in its index, as the state {KEY: {name: tensor}}.

    `found` is the result of `files_of`.
    """
    files: list[File] = []
    table: list[StoredTensor] = []
    nodes = []
    for key in keys:
        own = _tensors_of(reader, found, key, files)
        nodes.append(["dict", [t.name for t in own], [["tensor", len(table) + i] for i in range(len(own))]])
        table += own
    return Source(reader, _Files(reader, files), ["dict", list(keys), nodes], table)


def read_file(reader: Reader, file: File) -> bytes:
    """Reads a small file, such as a config or a tokenizer."""
    with _parsing(reader, file):
        return _start_of(reader, file, file.size)


def _tensors_of(reader: Reader, found: Mapping[str, File], key: str, parts: list[File]) -> list[StoredTensor]:
    """Returns the tensors of one key, and appends their files to `parts`."""
    shard_of: dict[str, str] = {}
    if key + _SINGLE in found:
        names = [key + _SINGLE]
    elif key + _INDEX in found:
        shard_of = _read_index(reader, found[key + _INDEX], posixpath.dirname(key))
        names = sorted({*shard_of.values()})
    else:
        raise _no_weights(reader, key, sorted(found))
    if absent := [name for name in names if name not in found]:
        raise Error(f"step {reader.checkpoint.step} lacks {first_few(absent)}, which its {key}{_INDEX} names")
    table = [
        stored
        for number, name in enumerate(names, len(parts))
        for stored in _read_header(reader, found[name], number)
        if not shard_of or shard_of.get(stored.name) == name
    ]
    if lost := sorted(shard_of.keys() - {stored.name for stored in table}):
        raise Error(
            f"step {reader.checkpoint.step} does not have {first_few(lost)} where its {key}{_INDEX} says"
        )
    parts += (found[name] for name in names)
    return table


def _no_weights(reader: Reader, key: str, names: list[str]) -> UsageError:
    """The error for a `key` that names no safetensors file, with the keys that would work."""
    indexed = [name.removesuffix(_INDEX) for name in names if name.endswith(_INDEX)]
    shards = tuple(f"{name}-" for name in indexed)
    single = [n.removesuffix(_SINGLE) for n in names if n.endswith(_SINGLE) and not n.startswith(shards)]
    problem = f"with no {key}{_SINGLE}" if key else "of which only safetensors files can be exported"
    keys = f"--key can be {first_few(indexed + single)}; " if indexed or single else ""
    return UsageError(
        f"step {reader.checkpoint.step} is another tool's folder, {problem}; {keys}"
        '"tierctl restore --to DIR" gives its files as they are'
    )


def _read_index(reader: Reader, file: File, folder: str) -> dict[str, str]:
    """Returns the file of each tensor, from a safetensors index."""
    with _parsing(reader, file):
        weight_map = json.loads(_start_of(reader, file, file.size))["weight_map"]
        return {name: posixpath.join(folder, shard) for name, shard in weight_map.items()}


def _read_header(reader: Reader, file: File, number: int) -> list[StoredTensor]:
    """Returns the tensors in a safetensors file, which is part `number`, in the order of their offsets."""
    table = []
    with _parsing(reader, file):
        start = 8 + int.from_bytes(_start_of(reader, file, 8), "little")
        for name, entry in json.loads(_start_of(reader, file, start)[8:]).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{name} has the unknown dtype {entry['dtype']}")
            dtype, shape = torch_dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
            if not is_shape(shape):
                raise ValueError(f"{name} has an impossible shape")
            first, end = map(int, entry["data_offsets"])
            if not 0 <= first <= end <= file.size - start or end - first != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the offsets of {name} do not match its shape or the file")
            table.append(StoredTensor(name, dtype, shape, start + first, end - first, True, number))
    return sorted(table, key=lambda stored: stored.offset)


def _start_of(reader: Reader, file: File, size: int) -> bytes:
    """Reads the first `size` bytes of a file."""
    if size > min(file.size, _MAX_JSON_SIZE):
        raise ValueError("it is cut short, or of another format")
    spans = reader.spans(0, min(file.size, chunk_count(size) * CHUNK))
    return b"".join(bytes(reader.read(file, *span).data) for span in spans)[:size]


@contextmanager
def _parsing(reader: Reader, file: File) -> Iterator[None]:
    """Reports a malformed file. It matches its checksums, so it was malformed when it was saved."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        name = file.name.removeprefix(f"{layout.FILES}/")
        raise Error(
            f"{name} of step {reader.checkpoint.step} cannot be understood: {error}; "
            '"tierctl restore --to DIR" gives it as it is'
        ) from error
