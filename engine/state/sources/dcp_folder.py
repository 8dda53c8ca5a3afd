"""Reads a folder from torch.distributed.checkpoint (DCP), with its nested dicts and lists restored."""

import io
import math
import pathlib
import posixpath
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.sources.contents import Chunk, Contents, Deferred, Extent, SourceTensor
from tierctl.engine.state.sources.files import BLOCK, Files
from tierctl.engine.state.sources.pickles import load_pickle, load_torch
from tierctl.engine.state.sources.torch_file import from_memory, read_torch
from tierctl.errors import Corrupt
from tierctl.tiers.format.record import is_shape
from tierctl.tiers.util.threads import for_each

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"

_MAX_LIST_LENGTH = 1 << 20


def read_dcp(files: Files, folder: str = "", *, share: slice) -> Contents:
    """Reads the metadata, and checks the sizes of this rank's `share` of the data files."""
    reader = _Reader(files, folder)
    try:
        entries = reader.entries()
        ends = sorted(reader.ends.items())
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"is not the metadata of a DCP checkpoint: {type(error).__name__}: {error!s:.200}"
        raise Corrupt(f"{files.describe(reader.name)} {problem}") from None
    for name, _ in ends:
        files.require_inside(name, reader.name)

    def check(item: tuple[str, int]) -> None:
        name, end = item
        if (size := files.require_listed(name, reader.name)) < end:
            raise files.truncated(name, size, end)

    for_each(check, ends[share], files.parallelism)
    return Contents(entries, reader.name)


def load_metadata(files: Files, name: str = METADATA) -> Any:
    """Unpickles DCP's metadata with an allow-list. Its objects are of subclasses of DCP's dataclasses."""
    return load_pickle(files.read(name), files.describe(name), _allowed())


class _Reader:
    """Turns DCP's metadata into a source's entries."""

    def __init__(self, files: Files, folder: str) -> None:
        self.name = posixpath.join(folder, METADATA)
        self.ends: dict[str, int] = {}
        """The size that each data file must have."""
        self._files = files
        self._folder = folder
        self._metadata = load_metadata(files, self.name)
        self._headers: dict[object, tuple[bytes, tuple[int, ...]]] = {}
        """By dtype, shape and length: the bytes before the elements of one such item, and its strides."""

    def entries(self) -> dict[Any, Any]:
        from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

        places = {}
        for index, place in self._metadata.storage_data.items():
            name = posixpath.join(self._folder, place.relative_path)
            if not is_shape((place.offset,)) or not is_shape((place.length,)):
                raise ValueError(f"{index.fqn} has an impossible offset or length")
            self.ends[name] = max(self.ends.get(name, 0), place.offset + place.length)
            places[index.fqn, None if index.offset is None else tuple(index.offset)] = name, place
        flat = {
            key: self._tensor(key, entry, places)
            if hasattr(entry, "chunks")
            else Deferred(partial(self._item, *places[key, None]))
            for key, entry in self._metadata.state_dict_metadata.items()
        }
        paths = {key: (key,) for key in flat} | (self._metadata.planner_data or {})
        if any(type(word) is int and word > _MAX_LIST_LENGTH for path in paths.values() for word in path):
            raise ValueError("it has a list of impossible length")
        return unflatten_state_dict(flat, paths)

    def _tensor(self, key: str, entry: Any, places: dict[Any, Any]) -> SourceTensor:
        dtype, shape = entry.properties.dtype, tuple(entry.size)
        if not (isinstance(dtype, torch.dtype) and is_shape(shape)):
            raise ValueError(f"{key} has an impossible dtype or shape")
        boxes = dict.fromkeys(Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks)
        if sum(box.overlap(Box.whole(shape)).volume for box in boxes) != math.prod(shape):
            problem = f"does not have every element of {key}; some ranks did not save their shards"
            raise Corrupt(f"{self._files.describe(self.name)} {problem}")
        chunks = [
            Chunk(box, partial(self._find, key, dtype, box, *places[key, box.start]))
            for box in boxes
            if box.volume
        ]
        return SourceTensor(dtype, shape, chunks)

    def _find(self, key: str, dtype: torch.dtype, box: Box, name: str, place: Any) -> Extent | Tensor:
        """Locates a chunk's elements. Items with the same header are parsed once, since a model has many."""
        kind, start = (dtype, box.size, place.length), place.offset
        header, strides = self._headers.get(kind, (b"", ()))
        if header and self._files.read(name, start, len(header)) == header:
            return Extent(name, start + len(header), strides)
        found = self._item(name, place)
        if not isinstance(found, SourceTensor) or (found.dtype, found.shape) != (dtype, box.size):
            raise Corrupt(f"{self._files.describe(name)} does not have {key} where {self.name} says")
        if isinstance(data := found.chunks[0].find(), Extent) and data.offset - start <= BLOCK:
            self._headers[kind] = self._files.read(name, start, data.offset - start), data.strides
        return data

    def _item(self, name: str, place: Any) -> Any:
        """Reads one item: a chunk of a tensor, or any other value."""
        if not (transforms := getattr(place, "transform_descriptors", None)):
            return read_torch(self._files, name, place.offset, place.length)
        described = self._files.describe(name)
        data = _decoded(self._files.read(name, place.offset, place.length), transforms, described)
        return from_memory(load_torch(io.BytesIO(data), described), described)


def _decoded(data: bytes, transforms: Any, described: str) -> bytes:
    """Undoes the compression of an item, with DCP's own extensions."""
    try:
        from torch.distributed.checkpoint._extension import ExtensionRegistry

        stream: Any = io.BytesIO(data)
        for extension in ExtensionRegistry().from_descriptor_list(transforms):
            stream = extension.transform_from(stream)  # type: ignore[attr-defined]
        return bytes(stream.read(-1))
    except Exception as error:
        raise Corrupt(f"{described} cannot be decoded with {transforms!r:.100}: {error!s:.200}") from None


@cache
def _allowed() -> dict[str, Any]:
    """What DCP's metadata consists of. Importing DCP takes a second, so it waits until it is needed."""
    from torch.distributed.checkpoint import filesystem, metadata

    classes = (
        *(metadata.Metadata, metadata.MetadataIndex, metadata.StorageMeta, metadata.BytesStorageMetadata),
        *(metadata.TensorStorageMetadata, metadata.ChunkStorageMetadata, metadata.TensorProperties),
        *(
            metadata._MEM_FORMAT_ENCODING,
            filesystem._StorageInfo,
            torch.serialization._get_layout,
            torch.Size,
        ),
    )
    return {
        **{f"{each.__module__}.{each.__name__}": each for each in classes},
        **{f"torch.{name}": each for name, each in vars(torch).items() if isinstance(each, torch.dtype)},
        **{f"{module}.PosixPath": pathlib.PurePosixPath for module in ("pathlib", "pathlib._local")},
        # Some releases of Python pickle an enum's member as a call of getattr. There is only this enum.
        "builtins.getattr": lambda _, name: metadata._MEM_FORMAT_ENCODING[name],
    }
