"""Decides what an export will hold, and refuses what cannot be exported, before anything is written."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tierctl.engine.mover.executor import Meter
from tierctl.engine.operations.export import as_dcp, as_safetensors
from tierctl.engine.operations.export.destination import staged
from tierctl.engine.operations.export.foreign import foreign_weights
from tierctl.engine.operations.export.items import Item
from tierctl.engine.operations.export.leaves import Leaf, dotted, leaves_of, weights_key, within
from tierctl.engine.operations.export.request import FLOATS, Format, Request
from tierctl.engine.operations.export.source import Source, saved_state
from tierctl.engine.state.flatten.converters import dtype_name, torch_dtype
from tierctl.engine.state.flatten.sparse_quantized import PACKED
from tierctl.engine.state.flatten.subclasses import SUBCLASS
from tierctl.engine.state.flatten.tree import TENSORS, is_plain, tag_of
from tierctl.engine.state.restore.mismatches import first_few
from tierctl.engine.state.restore.shard_index import explaining_out_of_memory
from tierctl.engine.state.snapshot.file_layout import SAFETENSORS_DTYPES
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Mismatch, Unsupported, UsageError
from tierctl.tiers.blocks import Buffers
from tierctl.tiers.util.log import log


@dataclass
class Export:
    """A checked export that is ready to be written."""

    source: Source
    request: Request
    items: list[Item]
    values: list[Leaf]
    """The leaves that are not tensors."""

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    @property
    def left_out(self) -> list[str]:
        return [] if self.request.format is Format.dcp else [dotted(leaf.bare) for leaf in self.values]

    @property
    def files(self) -> list[str]:
        if self.request.format is Format.dcp:
            return as_dcp.file_names(self.items)
        return as_safetensors.file_names(self.items, self.request.shard_size)

    def write(self, folder: Path, meter: Meter) -> None:
        step = self.source.reader.checkpoint.step
        with (
            staged(folder) as staging,
            meter(f"step {step} -> {folder}", self.size) as bar,
            explaining_out_of_memory(step),
        ):
            progress = bar or (lambda size: None)
            if self.request.format is Format.dcp:
                bare = self.request.strips_prefixes
                as_dcp.write(self.source, self.items, self.values, staging, progress, bare=bare)
            else:
                as_safetensors.write(self.source, self.items, self.request.shard_size, staging, progress)


def plan_export(reader: Reader, request: Request) -> Export:
    """Selects the leaves that `request` asks for, and checks that its format can hold them."""
    step = reader.checkpoint.step
    is_dcp = request.format is Format.dcp
    # Each page of a mapped file that was read would count toward this process's memory.
    reader.read_into(partial(Buffers, block=reader.tiers[0].driver.read_size))
    with explaining_out_of_memory(step):
        is_state = reader.checkpoint.kind == "state"
        source = saved_state(reader, request.rank) if is_state else foreign_weights(reader, request.key)
        if is_state and not is_dcp:
            request = replace(request, key=weights_key(source.tree, request.key))
        everything = leaves_of(source, as_dcp=is_dcp)
        for path in request.skip:  # Raises if it is misspelt.
            within(everything, path, step)
        selected = within(everything, request.key, step)
        leaves = [leaf for leaf in selected if not any(map(leaf.is_under, request.skip))]
        items = [_item(source, leaf, request) for leaf in leaves if tag_of(leaf.node) in TENSORS]
        values = [leaf for leaf in leaves if tag_of(leaf.node) not in TENSORS]
        _require_equal_ranks(source, leaves if is_dcp else [item.leaf for item in items], request.rank)
        _require_plain(values, is_dcp=is_dcp)
    if not (items or (is_dcp and values)):
        plain = first_few([dotted(leaf.bare) for leaf in values])
        found = f'; it has only plain values, in {plain}, and "--format dcp" holds those' * bool(values)
        raise UsageError(f'step {step} has no tensors to export in "{request.key or "its state"}"{found}')
    _require_distinct([item.name for item in items] + [_name(leaf, request) for leaf in values if is_dcp])
    export = Export(source, request, items, values)
    if export.left_out:
        log.warning("safetensors holds only tensors, so this is left out: %s", first_few(export.left_out))
    return export


def _name(leaf: Leaf, request: Request) -> str:
    if request.format is Format.dcp:
        return dotted(leaf.bare if request.strips_prefixes else leaf.saved)
    return leaf.name_within(request.key, bare=request.strips_prefixes)


def _item(source: Source, leaf: Leaf, request: Request) -> Item:
    stored = source.table[leaf.node[1]]
    name = dtype_name(stored.dtype)
    if request.format is Format.safetensors and name not in SAFETENSORS_DTYPES:
        raise _cannot_hold(leaf, f"is {name}, which safetensors lacks")
    is_cast = request.dtype is not None and name in FLOATS
    dtype = torch_dtype(str(request.dtype)) if is_cast else stored.dtype
    return Item(_name(leaf, request), leaf, stored, dtype)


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
        if kind.startswith("user:") and (is_dcp or not is_plain(leaf.node)):
            name = kind.removeprefix("user:")
            raise _cannot_hold(leaf, f"is a {name}, which only your own code can rebuild")
        if not is_dcp and not is_plain(leaf.node):
            raise _cannot_hold(leaf, f"is a {kind} with tensors in it, which have no names")


def _cannot_hold(leaf: Leaf, why: str) -> Unsupported:
    return Unsupported(f"{dotted(leaf.bare)} {why}; leave it out with --skip, or read it with tierctl.load")


def _require_distinct(names: list[str]) -> None:
    if clashing := [name for name, count in Counter(names).items() if count > 1]:
        raise Mismatch(f"several values would be named {first_few(clashing)}; try --keep-prefixes, or --skip")
