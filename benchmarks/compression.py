"""Compares tierctl's codec with plain zstd on trained weights and moments, with equal thread counts."""

import os
from functools import partial
from time import perf_counter

import torch
import zstandard

from benchmarks.harness import Bench, Figures, Report, Table, Target, interleave
from benchmarks.states import state_dicts, tensors_of
from benchmarks.workload import Training
from tierctl.tiers.blocks import Block, block_ranges
from tierctl.tiers.format import codec


def _samples() -> dict[str, memoryview]:
    saved = state_dicts(Training.load().state)
    weights, moments = tensors_of(saved["model"]), tensors_of(saved["optim"])
    groups = {
        "bf16 weights": [tensor.bfloat16() for tensor in weights.values()],
        "fp32 weights": list(weights.values()),
        "Adam's moments": [tensor for path, tensor in moments.items() if "exp_avg" in path],
    }
    joined = {name: torch.cat([tensor.flatten() for tensor in group]) for name, group in groups.items()}
    return {name: memoryview(tensor.cpu().view(torch.uint8).numpy()) for name, tensor in joined.items()}


def _ours(data: memoryview) -> Figures:
    blocks = [Block.of(data[at : at + size]) for at, size in block_ranges(0, len(data))]
    began, index = perf_counter(), bytearray()
    stored = sum(len(block.data) for block in codec.compress(blocks, index)) + len(index)
    return stored / len(data), perf_counter() - began


def _plain(data: memoryview) -> Figures:
    began, stream = (
        perf_counter(),
        zstandard.ZstdCompressor(3, threads=len(os.sched_getaffinity(0))).compressobj(),
    )
    stored = sum(len(stream.compress(data[at : at + size])) for at, size in block_ranges(0, len(data)))
    stored += len(stream.flush())
    return stored / len(data), perf_counter() - began


def run(bench: Bench) -> Report:
    rows, targets, limits = [], [], {"bf16 weights": 0.69, "fp32 weights": 0.85}
    for name, data in _samples().items():
        results = interleave({"ours": partial(_ours, data), "plain": partial(_plain, data)}, bench.rounds)
        rows.append([name])
        for ratio, seconds in results.values():
            rows[-1] += [f"{ratio:.3f}", f"{len(data) / seconds / 1e6:.0f}"]
        if name in limits:
            targets.append(Target(f"{name}: stored ÷ raw", results["ours"][0], limits[name]))
            targets.append(Target(f"{name}: time ÷ zstd 3", results["ours"][1] / results["plain"][1], 1))
    return Report(Table(["", "tierctl: stored ÷ raw", "MB/s", "zstd 3: stored ÷ raw", "MB/s"], rows), targets)
