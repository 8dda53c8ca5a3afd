"""Uses torch to digest the tensors that the copy engine cannot read. Ranks compare replicas by digest.

On the host, a tensor's digest is the CRC32C of its bytes in row-major order. torch cannot compute that on
an accelerator, so there the bytes are cut into rows of 32-bit words, and the digest is the sum modulo 2**64
of each word times a factor for its column and a factor for its row. The factors are odd, so one changed
word always changes the digest. Other changes are missed about once in 2**31 times.
"""

from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tierctl._native import crc32c
from tierctl.engine.state.snapshot.strided_copy import SLICE_BYTES, byte_slices

_COLUMNS = 2048
_ROW = 4 * _COLUMNS


def digest_on_host(tensor: Tensor) -> int:
    crc = 0
    for data in byte_slices(tensor):
        crc = crc32c(data.numpy(), crc)
    return crc


def digest_on_device(tensors: Sequence[Tensor]) -> Generator[int, None, list[int]]:
    """Digests tensors of one device. Yields the bytes done in each step, and returns the digests.

    Only one sum for each row is copied to the host, which is a thousandth of the bytes.
    """
    device = tensors[0].device
    counts = [-(-tensor.nbytes // _ROW) for tensor in tensors]
    factors = _odd_numbers(_COLUMNS + max(counts))
    of_columns = torch.from_numpy(factors[:_COLUMNS].astype(np.int32).astype(np.int64)).to(device)
    sums = torch.empty(sum(counts), dtype=torch.int64, device=device)
    products = torch.empty(min(len(sums), SLICE_BYTES // _ROW), _COLUMNS, dtype=torch.int64, device=device)
    done = 0
    for batch in _batches(tensors):
        words = batch.view(torch.int32).view(-1, _COLUMNS)
        rows = len(words)
        torch.sum(torch.mul(words, of_columns, out=products[:rows]), 1, out=sums[done : done + rows])
        done += rows
        del batch, words  # So that the next batch can reuse the memory.
        yield rows * _ROW
    by_tensor = np.split(sums.cpu().numpy().view(np.uint64), np.cumsum(counts)[:-1])
    return [int(each @ factors[_COLUMNS : _COLUMNS + len(each)]) for each in by_tensor]


def _batches(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yields the bytes of all tensors, each padded to whole rows.

    Joining small ones saves kernel launches.
    """
    zeros = torch.zeros(_ROW, dtype=torch.uint8, device=tensors[0].device)
    pieces, size = list[Tensor](), 0
    for tensor in tensors:
        for data in byte_slices(tensor):
            padding = -data.nbytes % _ROW
            if size + data.nbytes + padding > SLICE_BYTES:
                yield _concatenate(pieces)
                pieces, size = [], 0
            pieces += [data, zeros[:padding]] if padding else [data]
            size += data.nbytes + padding
    if pieces:
        yield _concatenate(pieces)


def _concatenate(pieces: list[Tensor]) -> Tensor:
    first = pieces[0]
    is_aligned = first.data_ptr() % 4 == 0 and first.storage_offset() % 4 == 0
    return first if len(pieces) == 1 and is_aligned else torch.cat(pieces)


def _odd_numbers(count: int) -> NDArray[np.uint64]:
    """Returns pseudo-random numbers that are the same on every rank: numpy guarantees this stream."""
    numbers: NDArray[np.uint64] = np.random.PCG64(0).random_raw(count) | np.uint64(1)
    return numbers
