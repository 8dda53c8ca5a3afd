"""Measures how long a save stalls training, and how long until it is synced on disk, in steady state."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

from benchmarks import contestants, limits
from benchmarks.harness import (
    Bench,
    Figures,
    Report,
    Target,
    beside_best_peer,
    best_peer,
    column_of,
    in_new_process,
    interleave,
    is_peer,
)
from benchmarks.savers import EAGER, LAZY, Saver
from benchmarks.states import State, bare_copy, state_dicts, synchronize
from benchmarks.workload import Training

BARE_COPY = "limit: copy_ into warm buffers"
BARE_WRITE = "limit: O_DIRECT write from tmpfs"
WRITE_AND_COPY = "limit: that write beside the engine's copy"


def time_save(saver: Saver, state: State) -> Figures:
    synchronize()
    began = perf_counter()
    saver.save(state)
    stall = perf_counter() - began
    saver.wait_until_synced()
    synced = perf_counter() - began
    saver.wait_until_idle()
    return stall, synced


def _timed(call: Callable[[], object]) -> float:
    began = perf_counter()
    call()
    synchronize()
    return perf_counter() - began


def _measure(bench: Bench) -> dict[str, Figures]:
    state = Training.load().state
    opened = {name: contestants.open_saver(name, bench) for name in contestants.NAMES}
    arena, file = limits.arena_for(state, bench.memory / "limit"), bench.disk / "limit"
    copy, engine_copy = bare_copy(state), limits.engine_copy(state, arena)

    def direct_write(queue: limits.Queue, *others: Callable[[], object]) -> Figures:
        write = partial(limits.direct_write, memoryview(arena), file, queue)
        seconds = _timed(partial(limits.at_once, write, *others))
        file.unlink()
        return 0, seconds

    trials: dict[str, Callable[[], Figures]] = {
        **{name: partial(time_save, saver, state) for name, saver in opened.items()},
        BARE_COPY: lambda: (_timed(copy), 0),
        "limit: the engine's copy with CRC32C": lambda: (_timed(engine_copy), 0),
        "limit: calling state_dict": lambda: (_timed(partial(state_dicts, state)), 0),
    }
    for name, queue in limits.QUEUES.items():
        trials[f"{BARE_WRITE}, {name}"] = partial(direct_write, queue)
        trials[f"{WRITE_AND_COPY}, {name}"] = partial(direct_write, queue, engine_copy)
    # The targets are a few percent, so the quick trials get more rounds.
    repeats = {name: 3 for name in trials if not is_peer(name)}
    results = interleave(trials, bench.rounds, warm_ups=2, repeats=repeats)
    for saver in opened.values():
        saver.close()
    return results


def run(bench: Bench) -> Report:
    results = in_new_process(_measure, bench)
    stall, synced = results[EAGER]
    write, both = (limits.fastest(results, prefix, 1) for prefix in (BARE_WRITE, WRITE_AND_COPY))
    targets = [
        Target("eager stall ÷ a bare copy_", stall / results[BARE_COPY][0], 1.25),
        Target("eager stall ÷ the best peer's", stall / best_peer(results, 0), 0.7),
        Target("lazy stall in save ÷ the best peer's", results[LAZY][0] / best_peer(results, 0), 0.025),
        Target("save to sealed on disk ÷ a bare direct write", synced / write, 1.05, floor=both / write),
    ]
    panels = {"training stalls": column_of(results, 0), "synced on disk": column_of(results, 1)}
    return Report(beside_best_peer(list(panels), results), targets, panels)
