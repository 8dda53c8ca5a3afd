"""Compression by chunks and byte planes."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.training import bits
from tierctl._native import CHUNK, guess_width, join_planes, split_planes
from tierctl.tiers.blocks import BLOCK, Block, Buffers, block_ranges
from tierctl.tiers.format import codec

NOISE = random.Random(0).randbytes(3 * CHUNK)


def weights(dtype, size=2 * CHUNK):
    values = torch.randn(size // dtype.itemsize, generator=torch.Generator().manual_seed(0)) * 0.02
    return bits(values.to(dtype))


MIXED = (
    weights(torch.float32, 9 * CHUNK) + NOISE + bytes(CHUNK) + weights(torch.bfloat16) + b"some text " * 999
)


def compressed(data):
    index, view = bytearray(), memoryview(data)
    blocks = [Block.of(view[at : at + size]) for at, size in block_ranges(0, len(data))]
    return b"".join(bytes(block.data) for block in codec.compress(blocks, index)), bytes(index)


def source(stored, index, size, requests=None):
    def read(offset, length):
        (requests if requests is not None else []).append(length)
        return memoryview(stored)[offset : offset + length]

    return codec.decompressing(read, index, size, Buffers())


@given(st.binary(max_size=200), st.sampled_from([1, 2, 4, 8]))
def test_planes_are_each_byte_of_the_elements_in_turn(data, width):
    planes, joined = bytearray(len(data)), bytearray(len(data))
    split_planes(data, planes, width)
    join_planes(planes, joined, width)
    whole = len(data) // width * width
    assert planes == b"".join(data[place:whole:width] for place in range(width)) + data[whole:]
    assert joined == data


@pytest.mark.parametrize("shift", [0, 1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_width_of_floats_is_found_wherever_they_start(dtype, shift):
    assert guess_width(weights(dtype)[shift : CHUNK + shift]) == dtype.itemsize


@pytest.mark.parametrize(("dtype", "ratio"), [(torch.bfloat16, 0.69), (torch.float32, 0.85)])
def test_floats_shrink(dtype, ratio):
    assert len(compressed(weights(dtype))[0]) <= ratio * len(weights(dtype))


def test_chunks_that_do_not_shrink_are_stored_as_they_are():
    assert compressed(NOISE)[0] == NOISE


def test_any_range_of_chunks_comes_back_from_one_request_for_its_frames():
    (stored, index), requests = compressed(MIXED), []
    read = source(stored, index, len(MIXED), requests)
    assert (codec.stored_size(index), len(index)) == (len(stored), codec.index_size(len(MIXED)))
    for first, count in [(0, 8), (3, 1), (7, 8), (12, 1), (14, 2)]:
        requests.clear()
        expected = MIXED[first * CHUNK :][: count * CHUNK]
        assert read(first * CHUNK, len(expected)) == expected
        assert len(requests) == 1 and requests[0] <= len(expected)


@settings(max_examples=40, deadline=None)
@given(st.data())
def test_damage_spoils_no_more_than_two_chunks_and_never_asks_for_much(data):
    original = MIXED[8 * CHUNK :]
    files, requests = list(map(bytearray, compressed(original))), []
    victim = data.draw(st.sampled_from(files))
    victim[data.draw(st.integers(0, len(victim) - 1))] ^= data.draw(st.integers(1, 255))
    found = source(*map(bytes, files), len(original), requests)(0, len(original))
    damaged = [
        at for at in range(0, len(original), CHUNK) if found[at:][:CHUNK].tobytes() != original[at:][:CHUNK]
    ]
    assert len(damaged) <= 2 and max(requests) <= BLOCK


@pytest.mark.parametrize("cut", ["frames", "index"])
def test_what_is_cut_off_reads_as_zeros(cut):
    data = weights(torch.float32)
    stored, index = compressed(data)
    stored, index = (stored[:-5], index) if cut == "frames" else (stored, index[:-5])
    assert source(stored, index, len(data))(0, len(data)).tobytes() == data[:CHUNK] + bytes(CHUNK)
