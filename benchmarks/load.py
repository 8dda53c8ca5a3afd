"""Times a new process's load of a model and an optimizer, with and without allocated optimizer state."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torchsnapshot

import tierctl
from benchmarks import contestants, limits, savers
from benchmarks.harness import (
    Bench,
    Figures,
    Report,
    Target,
    back_free_memory,
    beside_best_peer,
    best_peer,
    column_of,
    in_new_process,
    interleave,
    set_cache,
)
from benchmarks.states import State, state_dicts, synchronize, tensors_of
from benchmarks.workload import Training

BARE_READ, CHECKED_READ = "limit: O_DIRECT read", "limit: that read into buffers, and a copy with CRC32C"
BARE_COPY = "limit: a mapped copy with CRC32C"
_FREE_MEMORY = 256 << 20


def _fill(state: State, saved: dict[str, torch.Tensor]) -> None:
    for path, tensor in tensors_of(state_dicts(state)).items():
        tensor.copy_(saved[path])


def torch_load(state: State, folder: Path, mmap: bool = False) -> None:
    saved = torch.load(folder / "state.pt", mmap=mmap, map_location="cpu")
    if mmap:  # The optimizer would keep the mapped tensors, which would defer reading them.
        _fill(state, tensors_of(saved))
    else:
        for key, value in state.items():
            value.load_state_dict(saved[key])


def safetensors_load(state: State, folder: Path) -> None:
    _fill(state, safetensors.torch.load_file(folder / "state.safetensors"))


def dcp_load(state: State, folder: Path) -> None:
    dcp.load(state_dicts(state), checkpoint_id=folder, no_dist=True)


def snapshot_restore(state: State, folder: Path) -> None:
    torchsnapshot.Snapshot(str(folder)).restore(state)


PEERS: dict[str, tuple[savers.Write, Callable[[State, Path], None]]] = {
    "torch.load": (savers.torch_save, torch_load),
    "torch.load, mmap": (savers.torch_save, partial(torch_load, mmap=True)),
    "safetensors": (contestants.safetensors_save, safetensors_load),
    "dcp.load": (savers.dcp_save, dcp_load),
    "torchsnapshot": (contestants.snapshot_take, snapshot_restore),
}


def _write_all(bench: Bench) -> None:
    state = Training.load().state
    for name, (write, _) in PEERS.items():
        (bench.disk / name).mkdir()
        write(state, bench.disk / name)
    with tierctl.Checkpointer(bench.policy("run")) as ckpt:
        ckpt.save(1, state).wait()
        without_pool = shutil.ignore_patterns(".*")
        shutil.copytree(
            bench.memory / "run", bench.memory / "kept", ignore=without_pool, copy_function=os.link
        )
    (bench.memory / "kept").rename(bench.memory / "run")  # A crash leaves this copy; close frees it.


def _sums(state: State) -> dict[str, float]:
    return {path: tensor.sum().item() for path, tensor in tensors_of(state_dicts(state)).items()}


def _forget_moments(optim: torch.optim.Optimizer) -> Callable[[], None]:
    """Clears the optimizer's state, and returns a function that allocates it again."""
    optim.state.clear()

    def allocate() -> None:
        for p in optim.param_groups[0]["params"]:
            optim.state[p] = {
                "step": p.new_empty(()),
                "exp_avg": torch.empty_like(p),
                "exp_avg_sq": torch.empty_like(p),
            }

    return allocate


def _time_load(bench: Bench, name: str, warm: bool, fresh: bool = False) -> float:
    state = Training.load().state
    expected = _sums(state)
    torch._foreach_zero_(list(tensors_of(state_dicts(state)).values()))
    allocate = _forget_moments(state["optim"]) if fresh else None
    set_cache(bench.disk / (name if name in PEERS else "run"), warm=warm and name in PEERS)
    with tierctl.Checkpointer(bench.policy("run", in_memory=warm)) as ckpt:
        back_free_memory(_FREE_MEMORY)
        synchronize()
        began = perf_counter()
        if name in PEERS:
            if allocate and name != "torch.load":  # The others only fill tensors that they are given.
                allocate()
            PEERS[name][1](state, bench.disk / name)
        else:
            restored = ckpt.restore(state)
            assert restored and restored.tier == ("host" if warm else "disk")
        synchronize()
        seconds = perf_counter() - began
    assert _sums(state) == expected
    return seconds


def _time_limit(folder: Path, read: Callable[[Path, memoryview], None]) -> float:
    [path] = folder.glob("run/*/*.safetensors")
    buffer = limits.warm_buffer(path.stat().st_size)
    back_free_memory(_FREE_MEMORY)
    began = perf_counter()
    read(path, buffer)
    return perf_counter() - began


def _trial(bench: Bench, name: str) -> Figures:
    return tuple(in_new_process(_time_load, bench, name, *case) for case in ([False], [True], [True, True]))


def _bare_read(bench: Bench, read: Callable[[Path, memoryview], None]) -> Figures:
    return in_new_process(_time_limit, bench.disk, read), 0, 0


def run(bench: Bench) -> Report:
    in_new_process(_write_all, bench)
    trials = {
        **{name: partial(_trial, bench, name) for name in (*PEERS, "tierctl")},
        **{
            f"{BARE_READ}, {name}": partial(_bare_read, bench, partial(limits.direct_read, queue=queue))
            for name, queue in limits.QUEUES.items()
        },
        CHECKED_READ: partial(_bare_read, bench, limits.checked_read),
        BARE_COPY: lambda: (0, in_new_process(_time_limit, bench.memory, limits.mapped_copy), 0),
    }
    results = interleave(trials, bench.rounds)
    cold, warm, _ = results["tierctl"]
    read = limits.fastest(results, BARE_READ, 0)
    targets = [
        Target("restore from memory ÷ the best warm peer", warm / best_peer(results, 1), 0.6),
        Target(
            "restore from disk ÷ a bare direct read", cold / read, 1.2, floor=results[CHECKED_READ][0] / read
        ),
        Target("restore from disk ÷ the best cold peer", cold / best_peer(results, 0), 0.7),
    ]
    panels = {"load, cold cache": column_of(results, 0), "load, warm cache": column_of(results, 1)}
    return Report(beside_best_peer(["cold", "warm", "warm, new optimizer"], results), targets, panels)
