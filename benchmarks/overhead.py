"""Measures tierctl's cost when it saves nothing: a call to `due`, and the startup of a command."""

import subprocess
import sys
import timeit
from functools import partial
from time import perf_counter

import yaml

import tierctl
from benchmarks.harness import Bench, Figures, Report, Table, Target, interleave, ms
from benchmarks.states import synthetic

CHECKPOINTS = 30


def _time_python(*arguments: str) -> Figures:
    began = perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return (perf_counter() - began,)


def run(bench: Bench) -> Report:
    policy, file = bench.policy("run"), bench.disk / "run.yaml"
    policy["tiers"].append({"name": "shared", "driver": "shared", "path": str(bench.disk / "shared")})
    file.write_text(yaml.safe_dump(policy))
    with tierctl.Checkpointer(policy) as ckpt:
        for step in range(CHECKPOINTS):
            ckpt.save(step, synthetic(10, 1024))
        ckpt.wait()
        due = timeit.timeit(partial(ckpt.due, CHECKPOINTS), number=100_000) / 100_000

    ls = f"tierctl ls, {CHECKPOINTS} checkpoints on folders"
    trials = {
        ls: partial(_time_python, "-m", "tierctl", "-c", str(file), "ls"),
        "import torch": partial(_time_python, "-c", "import torch"),
    }
    results = {name: figures[0] for name, figures in interleave(trials, bench.rounds, warm_ups=1).items()}
    rows = [["due", f"{due * 1e6:.2f} µs"], *([name, f"{ms(time)} ms"] for name, time in results.items())]
    targets = [
        Target("due on a step that saves nothing", due * 1e6, 20, " µs"),
        Target("tierctl ls ÷ import torch", results[ls] / results["import torch"], 0.3),
    ]
    return Report(Table(["", "time"], rows), targets)
