"""Measures how tierctl's time and memory grow with ten times the bytes, or ten times the tensors."""

import os
import re
import threading
from functools import partial
from pathlib import Path
from time import perf_counter

import psutil

from benchmarks.harness import Bench, Figures, Report, Table, Target, in_new_process, interleave, ms
from benchmarks.save import time_save
from benchmarks.savers import Tierctl
from benchmarks.states import State, synthetic

SIZES = {
    "592 tensors, 149 MB": (592, 252_000),
    "592 tensors, 1.49 GB": (592, 2_520_000),
    "2,000 tensors of 1 KiB": (2_000, 1024),
    "20,000 tensors of 1 KiB": (20_000, 1024),
}


def _times(saver: Tierctl, state: State) -> Figures:
    stall, synced = time_save(saver, state)
    began = perf_counter()
    saver.ckpt.restore(state)
    restore = perf_counter() - began
    return stall, synced, restore


def _measure_times(bench: Bench) -> dict[str, Figures]:
    opened = {name: Tierctl(bench.policy(name)) for name in SIZES}
    trials = {name: partial(_times, opened[name], synthetic(*size)) for name, size in SIZES.items()}
    results = interleave(trials, 3 * bench.rounds, warm_ups=2)
    for saver in opened.values():
        saver.close()
    return results


def _private_memory() -> int:
    """Returns the anonymous memory of this process and its mover. The pool is shared, so it is excluded."""
    pids = [os.getpid(), *(child.pid for child in psutil.Process().children())]
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return 1024 * sum(map(int, re.findall(r"RssAnon:\s*(\d+)", statuses)))


def _measure_memory(bench: Bench, name: str) -> int:
    state, done = synthetic(*SIZES[name]), threading.Event()
    samples = [_private_memory()]

    def sample() -> None:
        while not done.wait(0.005):
            samples.append(_private_memory())

    sampler, saver = threading.Thread(target=sample), Tierctl(bench.policy(f"memory of {name}"))
    sampler.start()
    for _ in range(3):
        _times(saver, state)
    done.set()
    sampler.join()
    saver.close()
    return max(samples) - samples[0]


def run(bench: Bench) -> Report:
    times = in_new_process(_measure_times, bench)
    memory = {name: in_new_process(_measure_memory, bench, name) for name in SIZES}
    rows = [[name, *map(ms, times[name]), f"{memory[name] / 1e6:.0f}"] for name in SIZES]
    header = ["", "stall, ms", "sealed on disk, ms", "restore from memory, ms", "memory beyond the pool, MB"]
    small, large, few, many = SIZES
    targets = [
        Target(f"{what}, ten times the {measure}", times[after][column] / times[before][column], 11)
        for measure, before, after in (("bytes", small, large), ("tensors", few, many))
        for column, what in enumerate(("stall", "save to sealed", "restore"))
    ]
    targets.append(Target("memory beyond the pool, ten times the bytes", memory[large] / memory[small], 1.1))
    return Report(Table(header, rows), targets)
