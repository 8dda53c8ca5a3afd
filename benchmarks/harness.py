"""Helpers for all benchmarks: interleaved rounds, new processes, and tables."""

import mmap
import multiprocessing
import os
import platform
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Figures = tuple[float, ...]


@dataclass(frozen=True)
class Bench:
    """The folders and the number of rounds that a benchmark uses."""

    disk: Path
    memory: Path
    rounds: int
    backlog: int = 1
    """How many saves in a row tierctl must write to disk. With 1, it may skip one if a newer one exists."""

    @property
    def few_rounds(self) -> int:
        """The number of rounds for slow trials."""
        return (self.rounds + 1) // 2

    def policy(self, run: str, snapshot: str = "eager", *, in_memory: bool = True) -> dict[str, Any]:
        tiers = [
            {"name": "host", "driver": "memory", "path": str(self.memory), "capacity": "3.5GB"},
            {"name": "disk", "driver": "local", "path": str(self.disk), "keep": {"last": self.backlog}},
        ]
        return {"run": run, "save": {"snapshot": snapshot}, "tiers": tiers if in_memory else tiers[1:]}


@dataclass(frozen=True)
class Table:
    """A table that prints as Markdown."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        lines = [self.header, ["---"] + ["---:"] * (len(self.header) - 1), *self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@dataclass(frozen=True)
class Target:
    """A measured figure, and the limit that it should not exceed."""

    what: str
    measured: float
    limit: float
    unit: str = "×"
    floor: float | None = None
    """The same figure for the bare operations. If they leave no margin, within 10% of it counts as met."""

    @property
    def is_met(self) -> bool:
        return self.measured <= self.limit or self._is_near_floor

    @property
    def _is_near_floor(self) -> bool:
        return self.floor is not None and self.floor >= self.limit and self.measured <= 1.1 * self.floor

    def row(self) -> list[str]:
        met = "yes" if self.measured <= self.limit else "within 10% of the limit" if self.is_met else "NO"
        if self.floor is not None:
            met += f"; this machine's limit is {self.floor:.3g}{self.unit}"
        return [self.what, f"{self.measured:.3g}{self.unit}", f"≤ {self.limit:g}{self.unit}", met]


@dataclass(frozen=True)
class Report:
    """The results of one benchmark."""

    table: Table
    targets: Sequence[Target]
    panels: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The chart's data: maps each panel's title to the seconds that each compared method took."""


def describe_processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}"


def interleave(
    trials: Mapping[str, Callable[[], Figures]],
    rounds: int,
    warm_ups: int = 0,
    repeats: Mapping[str, int] | None = None,
) -> dict[str, Figures]:
    """Returns the medians of each trial's figures. Each round runs all trials, in a shuffled order.

    `repeats` says how often in each round a trial runs, if not once.
    """
    samples: dict[str, list[Figures]] = {name: [] for name in trials}
    shuffler = random.Random(0)
    repeated = [name for name in trials for _ in range((repeats or {}).get(name, 1))]
    for names in [list(trials)] * warm_ups + [repeated] * rounds:
        for name in shuffler.sample(names, len(names)):
            os.sync()  # The previous trial's dirty pages must not slow this trial.
            samples[name].append(trials[name]())
    return {
        name: tuple(map(statistics.median, zip(*figures[warm_ups:], strict=True)))
        for name, figures in samples.items()
    }


def in_new_process(call: Callable[..., T], *arguments: object) -> T:
    """Runs `call` in a process with the libraries preloaded, and no memory or caches of an earlier trial."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["benchmarks.contestants", "benchmarks.workload", "tierctl.engine.api.checkpointer"]
    )
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(call, *arguments).result()


def set_cache(folder: Path, *, warm: bool) -> None:
    """Reads the folder's files into the page cache if `warm`, and otherwise evicts them from it."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            if warm:
                buffer = bytearray(1 << 24)
                while file.readinto(buffer):
                    pass
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def back_free_memory(size: int) -> None:
    """Touches and frees memory, so that the next trial finds free pages that exist.

    A virtual machine returns its free pages to the host, and then takes milliseconds for each new MB. That
    would be timed for whichever trial runs after a pause.
    """
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def is_peer(name: str) -> bool:
    return not name.startswith(("tierctl", "limit", "no "))


def best_peer(results: Mapping[str, Figures], column: int) -> float:
    return min(figures[column] for name, figures in results.items() if is_peer(name) and figures[column])


def column_of(results: Mapping[str, Figures], column: int) -> dict[str, float]:
    """Returns one column of the results by name, without the entries that have no figure in it."""
    return {name: figures[column] for name, figures in results.items() if figures[column] > 0}


def ms(seconds: float) -> str:
    if not seconds:
        return ""
    return f"{seconds * 1000:.1f}" if abs(seconds) < 0.02 else f"{seconds * 1000:.0f}"


def beside_best_peer(titles: Sequence[str], results: Mapping[str, Figures]) -> Table:
    """Returns a table of each column in ms and its ratio to the best peer. Zero means no figure."""
    rows = []
    for name, figures in results.items():
        rows.append([name])
        for column, seconds in enumerate(figures[: len(titles)]):
            rows[-1] += [ms(seconds), f"{seconds / best_peer(results, column):.2f}" if seconds else ""]
    return Table(["", *(text for title in titles for text in (f"{title}, ms", "÷ best peer"))], rows)
