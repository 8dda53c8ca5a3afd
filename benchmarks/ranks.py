"""Helpers for the benchmarks with two ranks: the process group, and times that all ranks agree on."""

import os
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import Bench, Figures
from benchmarks.states import synchronize

RANKS = 2


def join_group(bench: Bench, rank: int) -> None:
    """Creates the default process group, and gives this rank its share of the cores and a GPU if any."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // RANKS))
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.device_count() >= RANKS else "gloo"
    dist.init_process_group(backend, f"file://{bench.memory}/store", rank=rank, world_size=RANKS)


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """Starts the call on all ranks at once, and returns this rank's seconds and result."""
    synchronize()
    dist.barrier()
    began = perf_counter()
    result = call()
    synchronize()
    return perf_counter() - began, result


def slowest(*seconds: float) -> Figures:
    """Returns the maximum of each figure over the ranks."""
    times = torch.tensor(seconds)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return tuple(times.tolist())
