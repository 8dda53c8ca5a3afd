"""Measures the stall of a job's first save, five steps after the job has restored from disk."""

import shutil
from functools import partial
from time import perf_counter

import tierctl
from benchmarks.contestants import open_saver
from benchmarks.harness import Bench, Figures, Report, Target, beside_best_peer, in_new_process, interleave
from benchmarks.savers import CACHED_DCP, EAGER
from benchmarks.states import synchronize
from benchmarks.workload import Training

STEPS = 5


def _seed(bench: Bench) -> None:
    with tierctl.Checkpointer(bench.policy(EAGER)) as ckpt:
        ckpt.save(0, Training.load().state)


def _time_tierctl(bench: Bench) -> Figures:
    training = Training.load()
    with tierctl.Checkpointer(bench.policy(EAGER)) as ckpt:
        restored = ckpt.restore(training.state)
        assert restored and restored.tier == "disk"
        for step in range(restored.step + 1, restored.step + 1 + STEPS):
            training.step()
            ckpt.due(step)
        synchronize()
        began = perf_counter()
        ckpt.save(step, training.state)
        return (perf_counter() - began,)


def _time_dcp(bench: Bench) -> Figures:
    training, saver = Training.load(), open_saver(CACHED_DCP, bench)
    for _ in range(STEPS):
        training.step()
    synchronize()
    began = perf_counter()
    saver.save(training.state)
    stall = perf_counter() - began
    saver.close()
    shutil.rmtree(bench.disk / CACHED_DCP)
    return (stall,)


def run(bench: Bench) -> Report:
    in_new_process(_seed, bench)
    trials = {CACHED_DCP: _time_dcp, EAGER: _time_tierctl}
    results = interleave({n: partial(in_new_process, t, bench) for n, t in trials.items()}, bench.few_rounds)
    target = Target(
        "first save ÷ that of DCP's cached stager", results[EAGER][0] / results[CACHED_DCP][0], 0.5
    )
    return Report(beside_best_peer(["first save stalls"], results), [target])
