"""Writes tensors as safetensors files, under the names that Hugging Face's loaders look for.

The safetensors library needs all of a file's tensors in memory at once, so this module streams them itself.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch

from tierctl.engine.operations.export.destination import INDEX
from tierctl.engine.operations.export.items import Item, batches, fetch, split_by_size
from tierctl.engine.operations.export.source import Source
from tierctl.engine.state.snapshot.file_layout import FileLayout, LayoutSpec
from tierctl.engine.storage.transfer import Progress


def file_names(items: Sequence[Item], shard_size: int) -> list[str]:
    names = list(_shards(items, shard_size))
    return [*names, INDEX] if names[1:] else names


def write(source: Source, items: Sequence[Item], shard_size: int, folder: Path, progress: Progress) -> None:
    """Writes the files, of at most `shard_size` bytes each, and an index if there are several."""
    shards = _shards(items, shard_size)
    for name, shard in shards.items():
        names, dtypes = [item.name for item in shard], [item.dtype for item in shard]
        shapes = [item.stored.shape for item in shard]
        layout = FileLayout(LayoutSpec(names, dtypes, shapes, [None] * len(shard), {}))
        with _synced(folder / name) as file:
            file.write(layout.header)
            for batch in batches([shard[index] for index in layout.order]):
                _append(source, batch, file)
                progress(sum(item.size for item in batch))
    if len(shards) > 1:
        weight_map = {item.name: name for name, shard in shards.items() for item in shard}
        index = {"metadata": {"total_size": sum(item.size for item in items)}, "weight_map": weight_map}
        with _synced(folder / INDEX) as file:
            file.write(json.dumps(index, indent=2, sort_keys=True).encode() + b"\n")


def _shards(items: Sequence[Item], shard_size: int) -> dict[str, Sequence[Item]]:
    """The items of each file, by file name."""
    shards = [items[span] for span in split_by_size([item.size for item in items], shard_size)]
    if len(shards) == 1:
        return {"model.safetensors": items}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}


def _append(source: Source, batch: Sequence[Item], file: BinaryIO) -> None:
    """Writes one batch. It is a separate function so that the batch is freed before the next is read."""
    for tensor in fetch(source, batch):
        if tensor.numel():
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)


@contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    """Creates a file, and syncs it to disk at the end of the block."""
    with open(path, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
