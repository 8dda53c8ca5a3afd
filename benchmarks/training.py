"""Times real training that saves every step or every tenth step, until the last save is synced."""

from dataclasses import replace
from functools import partial
from time import perf_counter

from benchmarks import contestants
from benchmarks.harness import Bench, Figures, Report, Table, column_of, in_new_process, interleave, ms
from benchmarks.savers import LAZY, Saver
from benchmarks.states import synchronize
from benchmarks.workload import Training

NOTHING = "no checkpoints"
SAVES_IN_A_ROW = 5


def _train(training: Training, saver: Saver | None, *, steps: int, every: int) -> Figures:
    """Returns the wall time per step, and the mean wait at the fence after a save."""
    began, at_fence = perf_counter(), 0.0
    for step in range(steps):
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
    seconds = perf_counter() - began
    if saver:
        saver.wait_until_idle()
    return seconds / steps, at_fence * every / steps


def _trial(training: Training, saver: Saver | None) -> Figures:
    always, _ = _train(training, saver, steps=SAVES_IN_A_ROW, every=1)
    return always, *_train(training, saver, steps=10, every=10)


def _measure(bench: Bench) -> dict[str, Figures]:
    training = Training.load()
    opened = {name: contestants.open_saver(name, bench) for name in contestants.NAMES}
    for saver in opened.values():
        _train(training, saver, steps=2, every=1)
    trials = {name: partial(_trial, training, opened.get(name)) for name in (NOTHING, *opened)}
    results = interleave(trials, bench.few_rounds)
    for saver in opened.values():
        saver.close()
    return results


def run(bench: Bench) -> Report:
    results = in_new_process(_measure, replace(bench, backlog=SAVES_IN_A_ROW))
    rows = []
    for name, (*times, fence) in results.items():
        rows.append([name])
        for seconds, without in zip(times, results[NOTHING], strict=False):
            rows[-1] += [ms(seconds), f"{seconds / without:.2f}"]
        rows[-1].append(f"{fence * 1000:.1f}" if name == LAZY else "")
    header = ["", "saving every step, ms", "÷ none", "every tenth, ms", "÷ none", "wait at the fence, ms"]
    panels = {
        "a step, saving every step": column_of(results, 0),
        "a step, saving every tenth": column_of(results, 1),
    }
    return Report(Table(header, rows), [], panels)
