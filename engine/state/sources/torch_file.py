"""Reads what `torch.save` wrote: a whole file, or one item of a DCP file.

torch loads it onto the meta device, which gives each storage's offset and reads no tensor. If those offsets
cannot be used, as with a repacked archive or the format of releases before 1.6, torch loads the tensors too.
"""

import io
import sys
import zipfile
from bisect import bisect_left
from functools import cache
from typing import IO, Any

from torch import Tensor
from torch.nn import Parameter

from tierctl.engine.state.flatten.tree import is_dense
from tierctl.engine.state.shards.local import is_dtensor
from tierctl.engine.state.sources.contents import Contents, Extent, SourceTensor, mapped, unreadable_optimizer
from tierctl.engine.state.sources.files import BLOCK, Files
from tierctl.engine.state.sources.pickles import load_torch, load_torch_file
from tierctl.errors import Corrupt, Unsupported
from tierctl.tiers.util.log import ignoring

_DESCRIPTOR_SIZES = (16, 24)
"""The bytes between the data of an archive's member and the next member, without and with ZIP64."""


def read_torch_checkpoint(files: Files, name: str) -> Contents:
    entries = read_torch_dict(files, name)
    if "ds_version" in entries and entries.get("optimizer") is None:  # ZeRO has it in files for each rank.
        entries["optimizer"] = unreadable_optimizer(f"the files beside {files.describe(name)}")
    return Contents(entries, name)


def read_torch_dict(files: Files, name: str) -> dict[Any, Any]:
    value = read_torch(files, name)
    if not isinstance(value, dict):
        kind = "tensor" if isinstance(value, SourceTensor) else type(value).__name__
        raise Corrupt(f"{files.describe(name)} holds a {kind}, where a checkpoint has a dict")
    return value


def read_torch(files: Files, name: str, offset: int = 0, size: int | None = None) -> Any:
    """Returns the value in a file or in a range of it, with a `SourceTensor` for each ordinary tensor."""
    described, path = files.describe(name), files.local_path(name) if size is None else None
    size = files.size(name) if size is None else size
    if size <= BLOCK:
        return from_memory(load_torch(io.BytesIO(files.read(name, offset, size)), described), described)
    unusable = (Corrupt, LookupError, zipfile.BadZipFile, NotImplementedError, RecursionError, ValueError)
    with (
        ignoring(*unusable, doing=f"locating the tensors in {described}"),
        files.open(name, offset, size) as file,
    ):
        return _located(file, name, offset, described)
    if path:
        return from_memory(load_torch_file(path), described)
    with files.open(name, offset, size) as file:
        return from_memory(load_torch(file, described), described)


def from_memory(value: Any, described: str) -> Any:
    """Replaces the ordinary tensors in a value that has been loaded."""

    def convert(item: Any) -> Any:
        if is_dtensor(item):
            raise Unsupported(f"{described} holds one rank's DTensors; save them with DCP, or gather them")
        if isinstance(item, Tensor) and item.is_meta:
            raise Corrupt(f"{described} holds tensors without values, which were saved from the meta device")
        return SourceTensor.of(item) if _is_ordinary(item) else item

    try:
        return mapped(value, convert)
    except RecursionError:
        raise Corrupt(f"{described} holds a value that contains itself") from None


def _is_ordinary(value: Any) -> bool:
    return type(value) in (Tensor, Parameter) and is_dense(value)


def _located(file: IO[bytes], name: str, offset: int, described: str) -> Any:
    """Loads the value without its tensors' elements. Raises LookupError if one of them cannot be located."""
    archive = _Archive(file)
    file.seek(0)
    tensor_at = cache(SourceTensor.in_one_piece)

    def convert(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if not _is_ordinary(item) or item.is_conj() or item.is_neg():
            raise LookupError("it has a tensor whose bytes are not its values")
        if not item.numel():
            return SourceTensor(item.dtype, tuple(item.shape), ())
        storage = item.untyped_storage()
        start = getattr(storage, "_checkpoint_offset", None)
        if start is None or not archive.has_member(start, storage.nbytes()):
            raise LookupError("a storage is not where torch expects it")
        extent = Extent(name, offset + start + int(item.storage_offset()) * item.itemsize, item.stride())
        return tensor_at(item.dtype, item.shape, extent)

    return mapped(load_torch(file, described, "meta"), convert)


class _Archive:
    """The directory of a zip archive. torch calculates offsets, and does not compare them with it."""

    def __init__(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            self._members = sorted(archive.infolist(), key=lambda member: member.header_offset)
            self._starts = [*(member.header_offset for member in self._members), archive.start_dir]
            if any(member.compress_type != zipfile.ZIP_STORED for member in self._members):
                raise LookupError("it is compressed")
            orders = (archive.read(m) for m in self._members if m.filename.endswith("/byteorder"))
            if next(orders, b"little").decode() != sys.byteorder:
                raise LookupError("it has another byte order")

    def has_member(self, start: int, size: int) -> bool:
        """Whether the data of some member is exactly this range."""
        following = bisect_left(self._starts, start)
        member, gap = self._members[following - 1], self._starts[following] - start - size
        has_descriptor = member.flag_bits & 8
        return member.file_size == size and gap in (_DESCRIPTOR_SIZES if has_descriptor else (0,))
