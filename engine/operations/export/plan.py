"""Decides what an export will hold, and refuses what cannot be exported, before anything is written."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tierctl.engine.mover.executor import Meter
from tierctl.engine.operations.export import as_dcp, as_safetensors
from tierctl.engine.operations.export.config_dtype import main_dtype, with_dtype
from tierctl.engine.operations.export.destination import staged
from tierctl.engine.operations.export.existing_files import add_model_files
from tierctl.engine.operations.export.items import Item
from tierctl.engine.operations.export.leaves import Leaf, dotted
from tierctl.engine.operations.export.model_files import ModelFiles
from tierctl.engine.operations.export.request import FLOATS, Format, Request
from tierctl.engine.operations.export.selection import Selected, select
from tierctl.engine.operations.export.source import Source
from tierctl.engine.state.flatten.converters import dtype_name, torch_dtype
from tierctl.engine.state.flatten.sparse_quantized import PACKED
from tierctl.engine.state.flatten.subclasses import SUBCLASS
from tierctl.engine.state.flatten.tree import TENSORS, is_plain, tag_of
from tierctl.engine.state.restore.mismatches import first_few
from tierctl.engine.state.restore.shard_index import explaining_out_of_memory
from tierctl.engine.state.snapshot.file_layout import SAFETENSORS_DTYPES, StoredTensor
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Mismatch, Unsupported, UsageError
from tierctl.tiers.util.log import log

_CONFIG = "config.json"


@dataclass
class Export:
    """A checked export that is ready to be written."""

    source: Source
    request: Request
    items: list[Item]
    values: list[Leaf]
    """The leaves that are not tensors."""
    model: ModelFiles

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    @property
    def left_out(self) -> list[str]:
        return [] if self.request.format is Format.dcp else [dotted(leaf.bare) for leaf in self.values]

    @property
    def files(self) -> list[str]:
        return [*self._weights_files, *self.model.configs, *self.model.tokenizer]

    @property
    def _weights_files(self) -> list[str]:
        if self.request.format is Format.dcp:
            return as_dcp.file_names(self.items)
        return as_safetensors.file_names(self.items, self.request.shard_size)

    def write(self, folder: Path, meter: Meter) -> list[str]:
        """Writes the export, and returns its files, apart from those that the folder has already."""
        step = self.source.reader.checkpoint.step
        with (
            staged(folder) as staging,
            meter(f"step {step} -> {folder}", self.size) as bar,
            explaining_out_of_memory(step),
        ):
            added = add_model_files(self.model, folder, staging)
            progress = bar or (lambda size: None)
            if self.request.format is Format.dcp:
                bare = self.request.strips_prefixes
                as_dcp.write(self.source, self.items, self.values, staging, progress, bare=bare)
            else:
                as_safetensors.write(self.source, self.items, self.request.shard_size, staging, progress)
        return [*self._weights_files, *added]


def plan_export(reader: Reader, request: Request) -> Export:
    """Selects the leaves that `request` asks for, and checks that its format can hold them."""
    step = reader.checkpoint.step
    is_dcp = request.format is Format.dcp
    reader.stop_mapping()
    with explaining_out_of_memory(step):
        source, request, leaves, model = selected = select(reader, request)
        values = [leaf for leaf in leaves if tag_of(leaf.node) not in TENSORS and not model.adapters]
        items = list(_adapter_items(selected) if model.adapters else _items(selected))
        _require_equal_ranks(source, leaves if is_dcp else [item.leaf for item in items], request.rank)
        _require_plain(values, is_dcp=is_dcp)
        source.require_stored([item.stored for item in items])
    if not (items or (is_dcp and values)):
        plain = first_few([dotted(leaf.bare) for leaf in values])
        found = f'; it has only plain values, in {plain}, and "--format dcp" holds those' * bool(values)
        raise UsageError(f'step {step} has no tensors to export in "{request.key or "its state"}"{found}')
    names = [posixpath.join(item.file or "", item.name) for item in items]
    _require_distinct(names + [_name(leaf, request) for leaf in values if is_dcp])
    if _CONFIG in model.configs and (dtype := main_dtype(items)):
        model.configs[_CONFIG] = partial(with_dtype, model.configs[_CONFIG], dtype)
    export = Export(source, request, items, values, model)
    if export.left_out:
        log.warning("safetensors holds only tensors, so this is left out: %s", first_few(export.left_out))
    return export


def _items(selected: Selected) -> Iterator[Item]:
    source, request, leaves, _ = selected
    for leaf in (leaf for leaf in leaves if tag_of(leaf.node) in TENSORS):
        yield _item(_name(leaf, request), leaf, source.table[leaf.node[1]], request)


def _adapter_items(selected: Selected) -> Iterator[Item]:
    """The tensors of the adapters' files, under PEFT's names."""
    source, request, leaves, model = selected
    by_path = {dotted(leaf.bare): leaf for leaf in leaves if tag_of(leaf.node) in TENSORS}
    for file, names in model.adapters.items():
        for name, origin in names.items():
            if isinstance(origin, StoredTensor):
                yield _item(name, Leaf(None, (name,), (), None), origin, request, file)
            elif leaf := by_path.get(origin):
                yield _item(name, leaf, source.table[leaf.node[1]], request, file)
            elif not any(f"{origin}.".startswith(f"{path}.") for path in request.skip):
                raise Mismatch(
                    f"the adapter needs {origin!r}, which step {source.reader.checkpoint.step} does not have "
                    "as a plain tensor; --tensors-only gives the tensors that it has"
                )


def _name(leaf: Leaf, request: Request) -> str:
    if request.format is Format.dcp:
        return dotted(leaf.bare if request.strips_prefixes else leaf.saved)
    return leaf.name_within(request.key, bare=request.strips_prefixes)


def _item(exported: str, leaf: Leaf, stored: StoredTensor, request: Request, file: str | None = None) -> Item:
    name = dtype_name(stored.dtype)
    if request.format is Format.safetensors and name not in SAFETENSORS_DTYPES:
        raise _cannot_hold(leaf, f"is {name}, which safetensors lacks")
    is_cast = request.dtype is not None and name in FLOATS
    dtype = torch_dtype(str(request.dtype)) if is_cast else stored.dtype
    return Item(exported, leaf, stored, dtype, file)


def _require_equal_ranks(source: Source, leaves: list[Leaf], rank: int | None) -> None:
    """Refuses values that differed between ranks, unless `rank` picks one. An RNG gives only a warning."""
    paths = list(dict.fromkeys(leaf.differed for leaf in leaves if leaf.differed))
    checkpoint = source.reader.checkpoint
    saved = f"step {checkpoint.step} was saved by {len(checkpoint.parts)} ranks, which differed in"
    if rank is None and (values := [path for path in paths if not source.differing[path]]):
        raise Mismatch(
            f"{saved} {first_few(values)}; take one rank's with --rank N, or leave it out with --skip"
        )
    if paths:
        log.warning("%s %s; this is rank %d's", saved, first_few(paths), rank or 0)


def _require_plain(values: list[Leaf], *, is_dcp: bool) -> None:
    """Refuses values that the format cannot hold, since weights must not go missing with only a warning."""
    for leaf in (leaf for leaf in values if tag_of(leaf.node) == "custom"):
        kind = leaf.node[1]
        if kind == SUBCLASS:
            raise _cannot_hold(leaf, "is a tensor subclass that consists of several tensors")
        if kind == PACKED.name:
            raise _cannot_hold(leaf, "is a sparse or quantized tensor")
        if not is_dcp and not is_plain(leaf.node):
            raise _cannot_hold(leaf, f"is a {kind} with tensors in it, which have no names")


def _cannot_hold(leaf: Leaf, why: str) -> Unsupported:
    return Unsupported(f"{dotted(leaf.bare)} {why}; leave it out with --skip, or read it with tierctl.load")


def _require_distinct(names: list[str]) -> None:
    if clashing := [name for name, count in Counter(names).items() if count > 1]:
        raise Mismatch(f"several values would be named {first_few(clashing)}; try --keep-prefixes, or --skip")
