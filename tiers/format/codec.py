"""Compresses files so that any range can still be read: each chunk becomes one zstd frame.

A chunk is first split into byte planes: the first bytes of all its elements, then the second, and so on.

A compressed file is the concatenation of its frames. Its index has a little-endian 64-bit entry for each
chunk: the offset at which the frame ends, times 256, plus the width of the elements in bytes. Width 0 means
that the chunk did not shrink, and is stored uncompressed.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress

from tierctl._native import CHUNK, guess_width, join_planes, split_planes
from tierctl.tiers.blocks import BLOCK, Block, Buffers, Source, chunk_count
from tierctl.tiers.util.threads import pipeline

MIN_FILE_SIZE = 64 << 10
"""A smaller file is not worth an index, and is stored uncompressed."""

_ENTRY = struct.Struct("<Q")
_MAX_THREADS = 8
_RAW = 0

Frame = tuple[int, bytes | memoryview]
"""A chunk's element width, and its stored bytes."""


def index_size(file_size: int) -> int:
    return _ENTRY.size * chunk_count(file_size)


def stored_size(index: bytes) -> int:
    """The size of the compressed file that has this index."""
    return int.from_bytes(index[-_ENTRY.size :], "little") >> 8


def compress(blocks: Iterable[Block], index: bytearray) -> Iterator[Block]:
    """Compress `blocks`, which must consist of whole chunks. The output is never longer than the input.

    It appends to `index`, which is complete once the output has been consumed.
    """
    threads = min(len(os.sched_getaffinity(0)) + 1, _MAX_THREADS)
    buffers = Buffers()
    output = buffers.take(BLOCK)
    end = filled = 0
    for frames in pipeline(_compress_block, blocks, threads):
        for element_width, frame in frames:
            end += len(frame)
            index += _ENTRY.pack(end << 8 | element_width)
            rest = memoryview(frame)
            while rest:  # Pack the frames into whole, aligned blocks, which allow direct I/O.
                piece, rest = rest[: BLOCK - filled], rest[BLOCK - filled :]
                output[filled : filled + len(piece)] = piece
                filled += len(piece)
                if filled == BLOCK:
                    yield Block.of(output)
                    output, filled = buffers.take(BLOCK), 0
    if filled:
        yield Block.of(output[:filled])


def _compress_block(block: Block) -> list[Frame]:
    from zstandard import ZstdCompressionParameters, ZstdCompressor

    # Planes get a minimal match search: matches among exponents are accidental, and cost more than they save.
    few_matches = ZstdCompressionParameters.from_level(1, source_size=CHUNK, hash_log=6, min_match=7)
    for_planes, for_bytes = ZstdCompressor(compression_params=few_matches), ZstdCompressor(level=1)
    scratch = memoryview(bytearray(CHUNK))
    frames: list[Frame] = []
    for start in range(0, len(block.data), CHUNK):
        chunk = block.data[start : start + CHUNK]
        if (width := guess_width(chunk)) == 1:
            frame = for_bytes.compress(chunk)
        else:
            split_planes(chunk, scratch[: len(chunk)], width)
            frame = for_planes.compress(scratch[: len(chunk)])
        frames.append((width, frame) if len(frame) < len(chunk) else (_RAW, chunk))
    return frames


def decompressing(stored: Source, index: bytes, file_size: int, buffers: Buffers) -> Source:
    """Return a `Source` of a compressed file's original bytes. It reads only ranges of whole chunks.

    A chunk that cannot be decompressed reads as zeros, and the caller's checksum then reports it.
    """
    from zstandard import ZstdDecompressor, ZstdError

    entries = [0, *(entry for (entry,) in _ENTRY.iter_unpack(index[: len(index) // 8 * 8]))]
    ends = [entry >> 8 for entry in entries]

    def read(offset: int, size: int) -> memoryview:
        output = buffers.take(max(0, min(size, file_size - offset)))
        chunks = range(offset // CHUNK, chunk_count(offset + len(output)))
        plausible = [n for n in chunks if n + 1 < len(ends) and 0 < ends[n + 1] - ends[n] <= CHUNK]
        frames = _read_frames(stored, ends, plausible)
        decompressor, scratch = ZstdDecompressor(max_window_size=CHUNK), memoryview(bytearray(CHUNK))
        for number in chunks:
            target = output[number * CHUNK - offset :][:CHUNK]
            with suppress(KeyError, ValueError, ZstdError):
                frame, width = frames[number], entries[number + 1] & 0xFF
                if width == _RAW:
                    target[:] = frame
                    continue
                planes = scratch[: len(target)]
                if decompressor.stream_reader(frame).readinto(planes) == len(target):
                    join_planes(planes, target, width)
                    continue
            target[:] = bytes(len(target))
        return output

    return read


def _read_frames(stored: Source, ends: list[int], numbers: list[int]) -> dict[int, memoryview]:
    """Read the frames of these chunks. That takes one request, unless the index is damaged."""
    if not numbers or numbers[-1] - numbers[0] >= len(numbers):
        return {number: stored(ends[number], ends[number + 1] - ends[number]) for number in numbers}
    start = ends[numbers[0]]
    data = stored(start, ends[numbers[-1] + 1] - start)
    return {number: data[ends[number] - start : ends[number + 1] - start] for number in numbers}
