"""Reads one checkpoint into a live state, or into a new tree."""

from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch

from tierctl._native import CHUNK
from tierctl.engine.reader import Reader
from tierctl.engine.state.collector import collector_paused
from tierctl.engine.state.context import Build
from tierctl.engine.state.matching import Matcher
from tierctl.engine.state.part import read_table
from tierctl.engine.state.placement import Placement, copy_threads
from tierctl.engine.state.selection import Selection
from tierctl.engine.state.targets import Targets
from tierctl.engine.state.tree import Node
from tierctl.errors import Corrupt, UsageError
from tierctl.tiers.manifest import File
from tierctl.tiers.threads import for_each


def restore_into(reader: Reader, state: MutableMapping[Any, Any], selection: Selection) -> None:
    if not isinstance(state, MutableMapping):
        raise UsageError(f"restore replaces values in the state, so that cannot be a {type(state).__name__}")
    _restore(reader, selection, False, lambda matcher, tree: matcher.into(tree, state))


def load_tree(reader: Reader, selection: Selection) -> Any:
    return _restore(reader, selection, True, Matcher.alone)


def _restore(
    reader: Reader, selection: Selection, on_host: bool, match: Callable[[Matcher, Node], Build]
) -> Any:
    checkpoint = reader.checkpoint
    if checkpoint.kind != "state":
        raise UsageError(
            f'step {checkpoint.step} is another tool\'s folder; get it with "tierctl restore --to DIR"'
        )
    data = reader.record_bytes(0)
    with collector_paused():
        record, targets = reader.parse_record(0, data), Targets(on_host=on_host)
        try:
            (file,) = record.files
            table = read_table(record.state["tensors"], file.size)
            build = match(Matcher(table, targets, selection), record.state["tree"])
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise Corrupt(f"the record of step {checkpoint.step} makes no sense: {error!r}") from error
        placement = targets.place()
    _read(reader, file, placement)
    return build()


def _read(reader: Reader, file: File, placement: Placement) -> None:
    """Only checked bytes reach a tensor, and only the chunks that hold one are read."""
    if placement.engine:
        reader.read_into(placement.new_buffers())
    placement.synchronize()
    needed = np.zeros(len(file.checksums) + 2, np.int8)
    for offset, size in placement.extents:
        needed[1 + offset // CHUNK : 2 + (offset + size - 1) // CHUNK] = 1
    edges = np.flatnonzero(np.diff(needed)).reshape(-1, 2).tolist()
    spans = [
        span for first, end in edges for span in reader.spans(first * CHUNK, min(end * CHUNK, file.size))
    ]

    def read(span: tuple[int, int]) -> None:
        with torch.inference_mode():
            placement.scatter(reader.read(file, *span).data, span[0])

    for_each(read, spans, min(len(spans), copy_threads() if reader.is_from_memory else reader.parallelism))
    placement.synchronize()
    torch.autograd.graph.increment_version(
        [tensor for tensor in placement.tensors if not tensor.is_inference()]
    )
