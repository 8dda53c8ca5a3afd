"""Measures the stall of DCP's saves and of Accelerate's save_state, with and without tierctl."""

import itertools
import shutil
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch.distributed.checkpoint as dcp
from accelerate import Accelerator

import tierctl
from benchmarks.harness import (
    Bench,
    Figures,
    Report,
    Table,
    Target,
    back_free_memory,
    in_new_process,
    interleave,
    ms,
)
from benchmarks.states import state_dicts, synchronize
from benchmarks.workload import Training
from tierctl.integrations.dcp import Writer

NAMES = ("dcp.async_save", "dcp.save", "Accelerate's save_state")
TO_TMPFS = "limit: save_state to a tmpfs folder"


def _trial(save: Callable[[], Any], finish: Callable[[], object]) -> Figures:
    back_free_memory(3 << 30)
    synchronize()
    began = perf_counter()
    saving = save()
    stall = perf_counter() - began
    if hasattr(saving, "result"):
        saving.result()
    finish()
    return (stall,)


def _measure(bench: Bench) -> dict[str, Figures]:
    training, accelerator, steps = Training.load(), Accelerator(), itertools.count(1)
    accelerator.prepare(training.model, training.optim)
    folder = bench.disk / "plain"
    with (
        tierctl.Checkpointer(bench.policy("states")) as ckpt,
        tierctl.Checkpointer(bench.policy("folders")) as folders,
    ):

        def through_dcp(save: Callable[..., Any], ours: bool) -> Any:
            where = {"storage_writer": Writer(ckpt, next(steps))} if ours else {"checkpoint_id": folder}
            return save(state_dicts(training.state), no_dist=True, **where)

        def through_save_dir() -> None:
            with folders.save_dir(next(steps)) as path:
                accelerator.save_state(str(path))

        pairs = [
            [partial(through_dcp, save, ours) for ours in (False, True)]
            for save in (dcp.async_save, dcp.save)
        ]
        pairs.append([partial(accelerator.save_state, str(folder)), through_save_dir])
        trials = {}
        for name, (plain, ours) in zip(NAMES, pairs, strict=True):
            trials[name] = partial(_trial, plain, partial(shutil.rmtree, folder))
            trials[f"{name}, tierctl"] = partial(_trial, ours, lambda: (ckpt.wait(), folders.wait()))
        in_memory = bench.memory / "plain"
        trials[TO_TMPFS] = partial(
            _trial, partial(accelerator.save_state, str(in_memory)), partial(shutil.rmtree, in_memory)
        )
        return interleave(trials, bench.rounds, warm_ups=2)


def run(bench: Bench) -> Report:
    results = in_new_process(_measure, bench)
    stalls = {name: (results[name][0], results[f"{name}, tierctl"][0]) for name in NAMES}
    rows = [[name, ms(plain), ms(ours), f"{ours / plain:.2f}"] for name, (plain, ours) in stalls.items()]
    (to_disk, through_save_dir), (to_tmpfs,) = stalls[NAMES[2]], results[TO_TMPFS]
    rows.append([TO_TMPFS, ms(to_tmpfs), "", f"{to_tmpfs / to_disk:.2f}"])
    plain, ours = stalls[NAMES[0]]
    # The framework writes the files itself, with no timeout. Only in memory can a hung disk not stop it.
    floor = to_tmpfs / to_disk
    targets = [
        Target("dcp.async_save: stall with tierctl ÷ without", ours / plain, 0.5),
        Target("save_dir ÷ the framework's plain save", through_save_dir / to_disk, 1, floor=floor),
    ]
    return Report(Table(["", "stall, ms", "with tierctl, ms", "ratio"], rows), targets)
