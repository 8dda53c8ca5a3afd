"""Times the whole command `tierctl simulate` for the reference run."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from time import perf_counter

from benchmarks.harness import Bench, Figures, Report, Table, Target, interleave

POLICY = Path(__file__).resolve().parents[1] / "configs" / "reference.yaml"
CASES = {"no failures": [], "a failure every 2.78 h": ["--mtbf", "2.78h"]}


def _trial(options: list[str]) -> Figures:
    command = [sys.executable, "-m", "tierctl", "simulate", POLICY, "--bytes=7TB", "--nodes=640", "--days=76"]
    began = perf_counter()
    subprocess.run([*command, *options], check=True, capture_output=True)
    return (perf_counter() - began,)


def run(bench: Bench) -> Report:
    results = interleave(
        {name: partial(_trial, options) for name, options in CASES.items()}, bench.few_rounds
    )
    rows = [[name, f"{seconds:.1f}"] for name, (seconds,) in results.items()]
    slowest = max(seconds for (seconds,) in results.values())
    return Report(Table(["", "time, s"], rows), [Target("simulating the reference run", slowest, 10, " s")])
