"""Compares tierctl with each mode of torch.distributed.checkpoint, for GPT-2 and AdamW on two FSDP2 ranks."""

import itertools
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tierctl
from benchmarks.harness import (
    Bench,
    Figures,
    Report,
    Target,
    beside_best_peer,
    best_peer,
    in_new_process,
    interleave,
    set_cache,
)
from benchmarks.ranks import RANKS, join_group, slowest, timed
from benchmarks.savers import CACHED_DCP, EAGER, LAZY, cached_stager
from benchmarks.states import State, device, state_dicts
from benchmarks.workload import Training

_steps = itertools.count(1)


def _sharded_state() -> State:
    training = Training.load()
    model, mesh = training.model, init_device_mesh(device().type, (RANKS,))
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh)
    training.optim = torch.optim.AdamW(model.parameters(), lr=1e-5)
    training.step()
    training.optim.zero_grad()
    return {"model": model, "optim": training.optim}


def _dcp_save(state: State, folder: Path, save: Callable[..., Any]) -> Figures:
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    stall, saving = timed(lambda: save(state_dicts(state), checkpoint_id=folder))
    if save is not dcp.save:
        saving.result()
    return slowest(stall, 0, 0)


def _tierctl_save(state: State, ckpt: tierctl.Checkpointer) -> Figures:
    stall, _ = timed(lambda: ckpt.save(next(_steps), state))
    ckpt.wait()
    return slowest(stall, 0, 0)


def _loads(state: State, folder: Path, cold: Callable[[], Any], warm: Callable[[], Any]) -> Figures:
    times = []
    for is_warm, load in enumerate((cold, warm)):
        set_cache(folder, warm=bool(is_warm))
        weights = next(state["model"].parameters()).detach().to_local()
        expected = weights.clone()
        weights.zero_()
        times.append(timed(load)[0])
        assert torch.equal(weights, expected)
    return slowest(0, *times)


def _rank(bench: Bench, rank: int) -> dict[str, Figures]:
    join_group(bench, rank)
    state, folder = _sharded_state(), bench.disk / "dcp"
    modes: dict[str, Callable[..., Any]] = {
        "dcp.save": dcp.save,
        "dcp.async_save": dcp.async_save,
        CACHED_DCP: partial(dcp.async_save, async_stager=cached_stager()),
    }
    with (
        tierctl.Checkpointer(bench.policy("eager")) as eager,
        tierctl.Checkpointer(bench.policy("lazy", "lazy")) as lazy,
        tierctl.Checkpointer(bench.policy("eager", in_memory=False)) as from_disk,
    ):
        saves = {name: partial(_dcp_save, state, folder, save) for name, save in modes.items()}
        saves |= {EAGER: partial(_tierctl_save, state, eager), LAZY: partial(_tierctl_save, state, lazy)}
        results = interleave(saves, bench.rounds, warm_ups=2)

        def dcp_load() -> None:
            dcp.load(state_dicts(state), checkpoint_id=folder)

        restores = partial(from_disk.restore, state, only=list(state)), partial(eager.restore, state)
        loads = {
            "dcp.load": partial(_loads, state, folder, dcp_load, dcp_load),
            "tierctl restore": partial(_loads, state, bench.disk / "eager", *restores),
        }
        results |= interleave(loads, bench.rounds)
    dist.destroy_process_group()
    return results


def run(bench: Bench) -> Report:
    in_new_process(Training.prepare)
    with ThreadPoolExecutor(RANKS) as launcher:
        results, *_ = launcher.map(partial(in_new_process, _rank, bench), range(RANKS))
    restore = results["tierctl restore"]
    targets = [
        Target("2 FSDP2 ranks: eager stall ÷ DCP's best", results[EAGER][0] / best_peer(results, 0), 0.7),
        Target("2 FSDP2 ranks: restore from disk ÷ dcp.load, cold", restore[1] / best_peer(results, 1), 0.6),
        Target(
            "2 FSDP2 ranks: restore from memory ÷ dcp.load, warm", restore[2] / best_peer(results, 2), 0.6
        ),
    ]
    return Report(beside_best_peer(["training stalls", "cold load", "warm load"], results), targets)
