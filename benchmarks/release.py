"""Compares the stalls of this checkout and of the released commit, in one process and in two DDP ranks."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path

from benchmarks import overlay
from benchmarks.harness import Bench, Figures, Report, Table, Target, in_new_process, interleave, ms
from benchmarks.workload import Training

RELEASE = "5a17e78"
ROOT = Path(__file__).resolve().parents[1]


def _install_release() -> Path:
    """Installs the released commit unless an earlier run did, and returns its environment's interpreter."""
    folder = ROOT / "build" / f"release-{RELEASE}"
    if not (folder / "installed").exists():
        archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], stdout=subprocess.PIPE, check=True)
        with tempfile.TemporaryDirectory() as source:
            subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
            overlay.install(folder, Path(source))
        (folder / "installed").touch()
    return overlay.python_in(folder)


@contextmanager
def _job(bench: Bench, python: Path, run: str, snapshot: str, ranks: int) -> Iterator[Callable[[], Figures]]:
    """Starts the ranks with `python`. Yields a function that saves and returns the slowest rank's times."""
    shared = bench.policy(run, snapshot), (bench.memory / f"{run}.store").as_uri()
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            command = [python, "-m", "benchmarks.release_rank", json.dumps([*shared, rank, ranks])]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT, bufsize=0
            )
            processes.append(stack.enter_context(process))

        def save() -> Figures:
            for process in processes:
                process.stdin.write(b"\n")
            times = [json.loads(process.stdout.readline()) for process in processes]
            return tuple(map(max, zip(*times, strict=True)))

        try:
            yield save
        finally:
            for process in processes:  # Stop all ranks before waiting, since they close together.
                process.stdin.close()
    shutil.rmtree(bench.disk / run)


def run(bench: Bench) -> Report:
    in_new_process(Training.prepare)
    pythons = {"then": _install_release(), "now": Path(sys.executable)}
    rows, targets = [], []
    for ranks, snapshot in product((1, 2), ("eager", "lazy")):
        case = f"{snapshot}, {'one process' if ranks == 1 else 'two DDP ranks'}"
        with ExitStack() as stack:
            jobs = {
                name: stack.enter_context(_job(bench, python, f"{name}-{snapshot}-{ranks}", snapshot, ranks))
                for name, python in pythons.items()
            }
            results = interleave(jobs, 3 * bench.rounds, warm_ups=2)
        rows.append([case])
        for then, now in zip(results["then"], results["now"], strict=True):
            rows[-1] += [ms(then), ms(now), f"{now / then:.2f}"]
        targets.append(
            Target(f"{case}: stall ÷ that of {RELEASE}", results["now"][0] / results["then"][0], 1.1)
        )
    columns = [
        text
        for title in ("stall", "until the fence ends")
        for text in (f"{title} at {RELEASE}, ms", "now, ms", "ratio")
    ]
    return Report(Table(["", *columns], rows), targets)
