"""Times a save of 20,000 tensors of 1 KiB, where the cost per tensor dominates."""

from functools import partial

from benchmarks import contestants, savers
from benchmarks.harness import (
    Bench,
    Figures,
    Report,
    Target,
    beside_best_peer,
    best_peer,
    in_new_process,
    interleave,
)
from benchmarks.save import time_save
from benchmarks.states import synthetic


def _measure(bench: Bench) -> dict[str, Figures]:
    state = synthetic(20_000, 1024)
    opened = {name: contestants.open_saver(name, bench) for name in contestants.NAMES if name != savers.LAZY}
    trials = {name: partial(time_save, saver, state) for name, saver in opened.items()}
    results = interleave(trials, bench.few_rounds, warm_ups=1)
    for saver in opened.values():
        saver.close()
    return results


def run(bench: Bench) -> Report:
    results = in_new_process(_measure, bench)
    ratio = results[savers.EAGER][0] / best_peer(results, 0)
    target = Target("stall with 20,000 small tensors ÷ the best peer's", ratio, 0.3)
    return Report(beside_best_peer(["training stalls", "synced on disk"], results), [target])
