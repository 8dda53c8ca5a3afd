"""Times the whole command `tierctl simulate` for the reference run, and finds that policy's goodput."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from time import perf_counter

from benchmarks.harness import Bench, Figures, Report, Table, Target, interleave

POLICY = Path(__file__).resolve().parents[1] / "configs" / "reference.yaml"
FAILING = ["--mtbf", "2.78h"]
CASES = {"no failures": [], "a failure every 2.78 h": FAILING}
SEEDS = 5


def _trial(options: list[str]) -> Figures:
    """Returns the command's seconds, and the goodput in percent."""
    command = [sys.executable, "-m", "tierctl", "simulate", POLICY, "--bytes=7TB", "--nodes=640", "--days=76"]
    began = perf_counter()
    done = subprocess.run([*command, "--json", *options], check=True, capture_output=True)
    return perf_counter() - began, 100 * json.loads(done.stdout)[0]["goodput"]


def run(bench: Bench) -> Report:
    results = interleave(
        {name: partial(_trial, options) for name, options in CASES.items()}, bench.few_rounds
    )
    slowest = max(seconds for seconds, _ in results.values())
    others = (_trial([*FAILING, f"--seed={seed}"]) for seed in range(SEEDS))
    results[f"the same, the worst of {SEEDS} seeds"] = worst = min(others, key=lambda figures: figures[1])
    rows = [[name, f"{seconds:.1f}", f"{goodput:.1f}%"] for name, (seconds, goodput) in results.items()]
    targets = [
        Target("simulating the reference run", slowest, 10, " s"),
        Target("the reference policy's goodput, short of 100% by", 100 - worst[1], 5, "%"),
    ]
    return Report(Table(["", "time, s", "goodput"], rows), targets)
