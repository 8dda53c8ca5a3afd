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
from benchmarks.harness import Bench, Figures, Report, Table, Target, in_new_process, interleave, ms
from benchmarks.states import state_dicts, synchronize
from benchmarks.workload import Training
from tierctl.integrations.dcp import Writer

NAMES = ("dcp.async_save", "dcp.save", "Accelerate's save_state")


def _trial(save: Callable[[], Any], finish: Callable[[], object]) -> Figures:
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
        return interleave(trials, bench.rounds, warm_ups=2)


def run(bench: Bench) -> Report:
    results = in_new_process(_measure, bench)
    stalls = {name: (results[name][0], results[f"{name}, tierctl"][0]) for name in NAMES}
    rows = [[name, ms(plain), ms(ours), f"{ours / plain:.2f}"] for name, (plain, ours) in stalls.items()]
    plain, ours = stalls[NAMES[0]]
    return Report(
        Table(["", "stall, ms", "with tierctl, ms", "ratio"], rows),
        [Target("dcp.async_save: stall with tierctl ÷ without", ours / plain, 0.5)],
    )
