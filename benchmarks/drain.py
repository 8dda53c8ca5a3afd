"""Measures how much a pure-Python loop on its own core slows down while a save is written to disk."""

import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter, sleep

import psutil

from benchmarks import contestants, limits, savers
from benchmarks.harness import Bench, Figures, Report, Table, Target, in_new_process, interleave
from benchmarks.savers import EAGER, Saver
from benchmarks.states import State, synthetic
from benchmarks.workload import Training
from tierctl._native import chunk_checksums

LIMIT = "limit: O_DIRECT write and CRC32C, on another thread"


def _speed_during(wait: Callable[[], None]) -> Figures:
    """Loops until `wait` returns. Returns the iterations per second, and the longest iteration's time."""
    waiter = threading.Thread(target=wait)
    began = last = perf_counter()
    waiter.start()
    rounds, longest = 0, 0.0
    while waiter.is_alive():
        sum(number * number for number in range(1000))
        now = perf_counter()
        rounds, longest, last = rounds + 1, max(longest, now - last), now
    return rounds / (last - began), longest


def _set_cores(loop: set[int], others: set[int]) -> None:
    us = psutil.Process()
    for process in (us, *us.children()):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, others)
    os.sched_setaffinity(0, loop)


def _slowdown(start: Callable[[], object], wait: Callable[[], None], finish: Callable[[], None]) -> Figures:
    """Measures the loop during `wait`, against the mean of its speeds before `start` and after `finish`."""
    cores = os.sched_getaffinity(0)
    own, others = {min(cores)}, cores - {min(cores)}
    _set_cores(others, others)  # The threads and the mover that the save starts inherit these cores.

    def speed_during(call: Callable[[], None]) -> Figures:
        os.sched_setaffinity(0, own)
        figures = _speed_during(partial(_on, others, call))
        os.sched_setaffinity(0, others)
        return figures

    before, _ = speed_during(partial(sleep, 0.3))
    start()
    speed, longest = speed_during(wait)
    finish()
    after, _ = speed_during(partial(sleep, 0.3))
    _set_cores(cores, cores)
    return 100 * (1 - 2 * speed / (before + after)), longest


def _during_save(saver: Saver, state: State) -> Figures:
    return _slowdown(partial(saver.save, state), saver.wait_until_synced, saver.wait_until_idle)


def _during_bare_drain(source: memoryview, path: Path) -> Figures:
    """The least that a drain does: it checks the bytes and writes them, with hardly any Python."""
    write = partial(limits.direct_write, source, path, limits.QUEUES["2 × 64 MiB"])
    return _slowdown(
        lambda: None, partial(limits.at_once, write, partial(chunk_checksums, source)), path.unlink
    )


def _on(cores: set[int], call: Callable[[], None]) -> None:
    os.sched_setaffinity(0, cores)
    call()


def _measure(bench: Bench) -> dict[str, Figures]:
    opened = {name: contestants.open_saver(name, bench) for name in ("torchsnapshot async_take", EAGER)}
    state = Training.load().state
    trials = {name: partial(_during_save, saver, state) for name, saver in opened.items()}
    many = f"{EAGER}, 10,000 tensors of 64 KiB"
    opened[many] = savers.Tierctl(bench.policy("many"))
    trials[many] = partial(_during_save, opened[many], synthetic(10_000, 64 << 10))
    source = memoryview(limits.arena_for(state, bench.memory / "limit"))
    trials[LIMIT] = partial(_during_bare_drain, source, bench.disk / "limit")
    results = interleave(trials, 3 * bench.rounds, warm_ups=2)
    for saver in opened.values():
        saver.close()
    return results


def run(bench: Bench) -> Report:
    if len(os.sched_getaffinity(0)) < 2:
        return Report(Table(["This takes two cores."], []), [])
    results = in_new_process(_measure, bench)
    rows = [[name, f"{slower:.1f}", f"{pause * 1000:.1f}"] for name, (slower, pause) in results.items()]
    target = Target(
        "a Python loop is slower during the drain by", results[EAGER][0], 1.5, "%", results[LIMIT][0]
    )
    return Report(Table(["", "loop slower by, %", "longest pause, ms"], rows), [target])
