"""The wall time of real training that saves every step or every tenth, up to the last save's sync."""

import shutil
from functools import partial
from time import perf_counter

from benchmarks import savers
from benchmarks.harness import Bench, Figures, Report, Table, column_of, in_new_process, interleave, ms
from benchmarks.savers import LAZY, Saver
from benchmarks.workload import Training, synchronize

STEPS = 10
NOTHING = "no checkpoints"


def _train(training: Training, saver: Saver | None, every: int) -> Figures:
    """The wall time, and the mean wait at the fence after a save."""
    began, at_fence = perf_counter(), 0.0
    for step in range(STEPS):
        if saver and step % every == 0:
            saver.save(training.state)
        training.forward_and_backward()
        if saver:
            reached = perf_counter()
            saver.fence()
            at_fence += perf_counter() - reached
        training.optim.step()
    if saver:
        saver.wait_until_synced()
    synchronize()
    return perf_counter() - began, at_fence * every / STEPS


def _trial(bench: Bench, name: str) -> Figures:
    training = Training.load()
    saver = None if name == NOTHING else savers.open_saver(name, bench)
    for _ in range(2):
        training.step()
        if saver:
            saver.save(training.state)
            saver.wait_until_idle()
    tenth, fence = _train(training, saver, 10)
    every, _ = _train(training, saver, 1)
    if saver:
        saver.close()
        shutil.rmtree(bench.disk / name)
    return every, tenth, fence


def run(bench: Bench) -> Report:
    trials = {name: partial(in_new_process, _trial, bench, name) for name in (NOTHING, *savers.NAMES)}
    results = interleave(trials, bench.rounds // 2 | 1)
    rows = []
    for name, (*times, fence) in results.items():
        ratios = [(seconds, seconds / results[NOTHING][column]) for column, seconds in enumerate(times)]
        rows.append([name, *(f"{number:.2f}" for pair in ratios for number in pair)])
        rows[-1].append(ms(fence) if name == LAZY else "")
    header = ["", "every step, s", "÷ none", "every tenth, s", "÷ none", "wait at the fence, ms"]
    panels = {
        f"{STEPS} steps, saving every step": column_of(results, 0),
        f"{STEPS} steps, saving every tenth": column_of(results, 1),
    }
    return Report(Table(header, rows), [], panels)
