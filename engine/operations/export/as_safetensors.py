"""Writes tensors as safetensors files, under the names that Hugging Face's loaders look for.

The safetensors library needs all of a file's tensors in memory at once, so this module streams them itself.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import torch

from tierctl.engine.operations.export.destination import INDEX, synced
from tierctl.engine.operations.export.items import Item, batches, fetch, split_by_size
from tierctl.engine.operations.export.source import Source
from tierctl.engine.state.snapshot.file_layout import FileLayout, LayoutSpec
from tierctl.engine.storage.transfer import Progress


def file_names(items: Sequence[Item], shard_size: int) -> list[str]:
    names = list(_shards(items, shard_size))
    return [*names, INDEX] if _has_index(items, names) else names


def write(source: Source, items: Sequence[Item], shard_size: int, folder: Path, progress: Progress) -> None:
    """Writes the files, of at most `shard_size` bytes each, and an index if there are several."""
    shards = _shards(items, shard_size)
    for name, shard in shards.items():
        names, dtypes = [item.name for item in shard], [item.dtype for item in shard]
        shapes = [item.stored.shape for item in shard]
        layout = FileLayout(LayoutSpec(names, dtypes, shapes, [None] * len(shard), {}))
        with synced(folder / name) as file:
            file.write(layout.headers[0])
            for batch in batches([shard[index] for index in layout.order]):
                _append(source, batch, file)
                progress(sum(item.size for item in batch))
    if _has_index(items, list(shards)):
        weight_map = {item.name: name for name, shard in shards.items() for item in shard}
        index = {"metadata": {"total_size": sum(item.size for item in items)}, "weight_map": weight_map}
        with synced(folder / INDEX) as file:
            file.write(json.dumps(index, indent=2, sort_keys=True).encode() + b"\n")


def _shards(items: Sequence[Item], shard_size: int) -> dict[str, Sequence[Item]]:
    """The items of each file, by file name. PEFT cannot load an adapter that is split."""
    if items[0].file:
        return {str(file): list(own) for file, own in groupby(items, lambda item: item.file)}
    shards = [items[span] for span in split_by_size([item.size for item in items], shard_size)]
    if len(shards) == 1:
        return {"model.safetensors": items}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}


def _has_index(items: Sequence[Item], files: list[str]) -> bool:
    return len(files) > 1 and not items[0].file


def _append(source: Source, batch: Sequence[Item], file: BinaryIO) -> None:
    """Writes one batch. It is a separate function so that the batch is freed before the next is read."""
    for tensor in fetch(source, batch):
        if tensor.numel():
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
