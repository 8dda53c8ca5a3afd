"""What a snapshot leaves for the part's record, once the state is free to change."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tierctl._native import crc32c
from tierctl.engine.state.flatten.parameters import largest_magnitude
from tierctl.engine.state.snapshot.file_layout import Layout
from tierctl.engine.state.snapshot.tensor_copy import Numbers
from tierctl.tiers.blocks import Block


@dataclass
class Content:
    """The description and checksums of a part's file. It holds none of the state's memory."""

    layout: Layout
    description: dict[str, Any]
    parameters: dict[int, bool] | None
    """For the index of each parameter, whether it is trainable. None if their values are not checked."""
    digested: list[tuple[int, int, int]]
    """The index, offset and size of each tensor that the record has a checksum of, in the file's order."""
    scopes: dict[str, list[int]]
    checksums: list[int] = field(default_factory=list)
    """Of each chunk, once all are captured."""
    nonfinite: list[int] = field(default_factory=list)
    """The indices of the stored parameters with a NaN or an infinity, likewise."""

    @property
    def size(self) -> int:
        return self.layout.size

    def complete(self, checksums: list[int], indices: Numbers, counts: Numbers) -> None:
        """Takes the results of the copy. `counts` has the NaNs and infinities of the tensors in `indices`."""
        self.checksums, self.nonfinite = checksums, sorted(indices[counts > 0].tolist())

    def digesting(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Takes the checksums of `digested` as the file's blocks go by."""
        digests, waiting, start = {str(index): 0 for index, _, _ in self.digested}, deque(self.digested), 0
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
        """Whether that tensor has a NaN in the file's blocks."""
        dtype, shape = self.layout.outline.dtypes[index], self.layout.outline.shapes[index]
        first = self.layout.table[index][3]
        left = math.prod(shape) * dtype.itemsize
        for block in blocks:
            piece, first = block.data[first : first + left], max(0, first - len(block.data))
            if piece and math.isnan(largest_magnitude(torch.frombuffer(bytearray(piece), dtype=dtype))):
                return True
            if not (left := left - len(piece)):
                break
        return False
