"""Reads the header of a safetensors file."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

from safetensors import SafetensorError, safe_open

from tierctl.engine.state.shards.strides import row_major_strides
from tierctl.engine.state.snapshot.file_layout import SAFETENSORS_DTYPES, stored_dtype
from tierctl.engine.state.sources.contents import Contents, Extent, SourceTensor
from tierctl.engine.state.sources.files import Files, other_format
from tierctl.errors import Corrupt, Unsupported

START_SIZE = 9
_MAX_HEADER_SIZE = 100_000_000
"""The limit of safetensors itself."""
_DTYPES = {code: name for name, code in SAFETENSORS_DTYPES.items()}


def is_safetensors(start: bytes) -> bool:
    """Whether a file's first `START_SIZE` bytes are the length of a header and its opening brace."""
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _MAX_HEADER_SIZE


def read_safetensors(files: Files, name: str) -> Contents:
    """Lists the file's tensors. The library checks that they fill the file in order, without gaps."""
    described, size = files.describe(name), files.size(name)
    start = files.read(name, 0, min(size, START_SIZE))
    if not is_safetensors(start):
        raise other_format(described, start, "a safetensors file")
    offset = 8 + int.from_bytes(start[:8], "little")
    if size < offset:
        raise files.truncated(name, size, offset)
    with _with_header(files, name, offset) as path:
        forms, metadata = files.call(name, lambda: _parse(path, described))
    tensors = {}
    for key, code, shape in forms:
        if code not in _DTYPES:
            raise Unsupported(f"{described} has {key} in the dtype {code}, which tierctl cannot read")
        dtype = stored_dtype(_DTYPES[code])
        tensors[key] = SourceTensor.in_one_piece(dtype, shape, Extent(name, offset, row_major_strides(shape)))
        offset += math.prod(shape) * dtype.itemsize
    step = metadata.get("step", "")
    return Contents(tensors, name, int(step) if step.isdecimal() and len(step) < 19 else None)


def _parse(path: str, described: str) -> tuple[list[tuple[str, str, list[int]]], dict[str, str]]:
    """Returns each tensor's name, dtype and shape, in the order of their offsets, and the metadata."""
    try:
        with safe_open(path, "numpy") as file:
            slices = ((key, file.get_slice(key)) for key in file.offset_keys())
            return [(key, each.get_dtype(), each.get_shape()) for key, each in slices], file.metadata() or {}
    except SafetensorError as error:
        raise Corrupt(f"{described} is truncated or damaged: {error!s:.200}") from None


@contextmanager
def _with_header(files: Files, name: str, header_size: int) -> Iterator[str]:
    """Yields the path of the file, or of a sparse one with its header and size, since a URL has no path."""
    if path := files.local_path(name):
        yield path
        return
    with NamedTemporaryFile(prefix="tierctl-", suffix=".safetensors") as sparse:
        sparse.write(files.read(name, 0, header_size))
        sparse.truncate(files.size(name))
        yield sparse.name
