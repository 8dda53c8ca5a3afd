"""The metadata of a part's file. It outlives the snapshot, and is written to the part's record."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tierctl._native import crc32c
from tierctl.engine.state.flatten.parameters import largest_magnitude
from tierctl.engine.state.snapshot.copy_plan import Numbers
from tierctl.engine.state.snapshot.file_layout import FileLayout
from tierctl.engine.state.snapshot.splitter import Splitter
from tierctl.tiers.blocks import Block


@dataclass
class PartMetadata:
    """The layout, description and checksums of a part's file. It references none of the state's tensors."""

    layout: FileLayout
    description: dict[str, Any]
    """The `state` of the part's record."""
    parameters: dict[int, bool] | None
    """Whether each parameter is trainable, by its index. None if values are not checked."""
    digested: list[tuple[int, int, int]]
    """The index, offset and size of each tensor that gets its own checksum in the record, in file order."""
    scopes: dict[str, list[int]]
    """For each group of ranks that shares tensors: its size, and a digest of which tensors they are."""
    weights: tuple[str, ...] = ()
    """The paths of the weights, if they are stored apart."""
    splitter: Splitter | None = None
    checksums: list[int] = field(default_factory=list)
    """The checksum of each chunk. `complete` sets it."""
    nonfinite: list[int] = field(default_factory=list)
    """The indices of the stored parameters that have a NaN or an infinity. `complete` sets it."""

    @property
    def size(self) -> int:
        return self.layout.size

    def complete(self, checksums: list[int], indices: Numbers, counts: Numbers) -> None:
        """Stores the results of the copy. `counts` is the non-finite count for each of `indices`."""
        self.checksums = checksums
        self.nonfinite = sorted(indices[counts > 0].tolist())

    def report(self) -> None:
        """Lets the splitter learn from the checksums, once."""
        splitter, self.splitter = self.splitter, None
        if splitter:
            splitter.observe(self.layout, self.checksums)

    def digesting(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Yields the file's blocks unchanged, then adds the checksums of `digested` to the description."""
        digests = {str(index): 0 for index, _, _ in self.digested}
        waiting, start = deque(self.digested), 0
        for block in blocks:
            end = start + len(block.data)
            while waiting and waiting[0][1] < end:
                index, offset, size = waiting[0]
                piece = block.data[max(0, offset - start) : offset + size - start]
                digests[str(index)] = crc32c(piece, digests[str(index)])
                if offset + size > end:
                    break
                waiting.popleft()
            start = end
            yield block
        if digests:
            self.description["digests"] = digests

    def has_nan(self, index: int, blocks: Iterable[Block]) -> bool:
        """Whether the tensor with that index has a NaN, judging by the file's blocks."""
        dtype, shape = self.layout.spec.dtypes[index], self.layout.spec.shapes[index]
        first = self.layout.table[index][3]
        left = math.prod(shape) * dtype.itemsize
        for block in blocks:
            piece = block.data[first : first + left]
            first = max(0, first - len(block.data))
            if piece and math.isnan(largest_magnitude(torch.frombuffer(bytearray(piece), dtype=dtype))):
                return True
            if not (left := left - len(piece)):
                break
        return False
