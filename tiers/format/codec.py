"""Compression that leaves ranges readable: a zstd frame for each chunk, over its byte planes.

A compressed file is its chunks' frames in a row. Its index has a little-endian 64-bit entry for
each chunk: where the frame ends, times 256, plus the width of the elements whose planes it holds.
Width 0 is a chunk that did not shrink, and is stored as it is.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from tierctl._native import CHUNK, guess_width, join_planes, split_planes
from tierctl.tiers.blocks import BLOCK, Block, Buffers, chunk_count
from tierctl.tiers.source import Source
from tierctl.tiers.util.threads import pipeline

if TYPE_CHECKING:
    from zstandard import ZstdCompressor

SMALLEST = 64 << 10
"""A smaller file is not worth an index, and is stored as it is."""

_ENTRY = struct.Struct("<Q")
_MOST_THREADS = 8
_RAW = 0

Frame = tuple[int, bytes | memoryview]
"""A chunk's width, and its stored bytes."""


def index_size(file_size: int) -> int:
    return _ENTRY.size * chunk_count(file_size)


def stored_size(index: bytes) -> int:
    return int.from_bytes(index[-_ENTRY.size :], "little") >> 8


def compress(blocks: Iterable[Block], index: bytearray) -> Iterator[Block]:
    """Never longer than `blocks`, which must be whole chunks. `index` is complete once they have ended."""
    buffers, end = Buffers(), 0
    width = min(len(os.sched_getaffinity(0)) + 1, _MOST_THREADS)
    output, filled = buffers.take(BLOCK), 0
    for frames in pipeline(_frames, blocks, width):
        for element_width, frame in frames:
            end += len(frame)
            index += _ENTRY.pack(end << 8 | element_width)
            rest = memoryview(frame)
            while rest:  # Into whole, aligned blocks, which a disk takes without its cache.
                piece, rest = rest[: BLOCK - filled], rest[BLOCK - filled :]
                output[filled : filled + len(piece)] = piece
                filled += len(piece)
                if filled == BLOCK:
                    yield Block.of(output)
                    output, filled = buffers.take(BLOCK), 0
    if filled:
        yield Block.of(output[:filled])


def _frames(block: Block) -> list[Frame]:
    for_planes, for_bytes = _compressors()
    scratch, frames = memoryview(bytearray(CHUNK)), list[Frame]()
    for start in range(0, len(block.data), CHUNK):
        chunk = block.data[start : start + CHUNK]
        if (width := guess_width(chunk)) == 1:
            frame = for_bytes.compress(chunk)
        else:
            split_planes(chunk, scratch[: len(chunk)], width)
            frame = for_planes.compress(scratch[: len(chunk)])
        frames.append((width, frame) if len(frame) < len(chunk) else (_RAW, chunk))
    return frames


def _compressors() -> tuple["ZstdCompressor", "ZstdCompressor"]:
    """Repeats among exponents are chance, and cost more than they save; so that one hardly looks for any."""
    from zstandard import ZstdCompressionParameters, ZstdCompressor

    few_matches = ZstdCompressionParameters.from_level(1, source_size=CHUNK, hash_log=6, min_match=7)
    return ZstdCompressor(compression_params=few_matches), ZstdCompressor(level=1)


def decompressing(stored: Source, index: bytes, file_size: int, buffers: Buffers) -> Source:
    """For ranges of whole chunks. One that makes no sense comes back as zeros, for its checksum to judge."""
    from zstandard import ZstdDecompressor, ZstdError

    entries = [0, *(entry for (entry,) in _ENTRY.iter_unpack(index[: len(index) // 8 * 8]))]
    ends = [entry >> 8 for entry in entries]

    def read(offset: int, size: int) -> memoryview:
        output = buffers.take(max(0, min(size, file_size - offset)))
        chunks = range(offset // CHUNK, chunk_count(offset + len(output)))
        sound = [n for n in chunks if n + 1 < len(ends) and 0 < ends[n + 1] - ends[n] <= CHUNK]
        frames = _read_frames(stored, ends, sound)
        decompressor, scratch = ZstdDecompressor(max_window_size=CHUNK), memoryview(bytearray(CHUNK))
        for number in chunks:
            place = output[number * CHUNK - offset :][:CHUNK]
            with suppress(KeyError, ValueError, ZstdError):
                frame, width = frames[number], entries[number + 1] & 0xFF
                if width == _RAW:
                    place[:] = frame
                    continue
                planes = scratch[: len(place)]
                if decompressor.stream_reader(frame).readinto(planes) == len(place):
                    join_planes(planes, place, width)
                    continue
            place[:] = bytes(len(place))
        return output

    return read


def _read_frames(stored: Source, ends: list[int], numbers: list[int]) -> dict[int, memoryview]:
    """In one request, unless the index is damaged."""
    if not numbers or numbers[-1] - numbers[0] >= len(numbers):
        return {number: stored(ends[number], ends[number + 1] - ends[number]) for number in numbers}
    start = ends[numbers[0]]
    data = stored(start, ends[numbers[-1] + 1] - start)
    return {number: data[ends[number] - start : ends[number + 1] - start] for number in numbers}
