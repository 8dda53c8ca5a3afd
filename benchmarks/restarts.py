"""Measures how the cost of listing, opening and restoring a run grows from 10 restarts to 1,000."""

import contextlib
import io
import time
from collections.abc import Callable
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

import yaml

import tierctl
from benchmarks.harness import Bench, Figures, Report, Table, Target, in_new_process, interleave, ms
from benchmarks.restarted_run import KEPT, count_calls, new_state, real_job, restart
from tierctl.engine.storage.run import Run
from tierctl.policies.config.load import load_policy
from tierctl.policies.planning.compaction import MOST_STARTS
from tierctl.policies.planning.planner import plan
from tierctl.tools.cli import build

FEW, MANY = 10, 1000
_ROUNDS = 5
"""How many times each of the benchmark's rounds repeats these short calls."""


def restarted(folder: Path, restarts: int) -> Path:
    """Returns the policy of a run with at least that many restarts, whose first and last jobs are real.

    A long run stops just before its next compaction, when it costs the most.
    """
    tiers = [
        {"name": name, "driver": driver, "path": str(folder / name), "keep": {"last": KEPT}}
        for name, driver in (("nvme", "local"), ("lustre", "shared"))
    ]
    folder.mkdir(parents=True)
    (policy := folder / "run.yaml").write_text(yaml.safe_dump({"run": "run", "tiers": tiers}))
    real_job(policy)
    restart(policy, restarts - 1)
    run = Run(load_policy(policy))
    while restarts > MOST_STARTS and len(run.list_tiers().marks.recent_starts) != MOST_STARTS - 1:
        restart(policy, 1)
    real_job(policy)
    return policy


def operations(policy: Path) -> dict[str, Callable[[], float]]:
    """The calls to compare. Each returns the seconds that its measured part took."""
    command, parsed = build(("ls",)), load_policy(policy)
    mover = Run(parsed, training=True)

    def ls() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            command.main(["-c", str(policy), "ls"], standalone_mode=False)

    def job(*, restores: bool) -> float:
        began = time.perf_counter()
        with tierctl.Checkpointer(policy) as ckpt:
            opened = time.perf_counter() - began
            return _seconds(partial(ckpt.restore, new_state())) if restores else opened

    def plan_with(run: Run) -> None:
        plan(parsed, run.list_tiers(), datetime.now(timezone.utc))

    plan_with(mover)
    return {
        "ls": partial(_seconds, ls),
        "opening a Checkpointer": partial(job, restores=False),
        "a restore": partial(job, restores=True),
        "tierctl.load": partial(_seconds, partial(tierctl.load, policy)),
        "a mover's first plan": partial(_seconds, lambda: plan_with(Run(parsed, training=True))),
        "each later plan": partial(_seconds, partial(plan_with, mover)),
    }


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _measure(bench: Bench) -> dict[str, Figures]:
    """Returns each operation's seconds, files and folders after few restarts, and then after many."""
    runs = [operations(restarted(bench.disk / str(count), count)) for count in (FEW, MANY)]
    results: dict[str, Figures] = {}
    for name in runs[0]:
        trials = {str(index): partial(lambda call: (call(),), run[name]) for index, run in enumerate(runs)}
        for run, (seconds,) in zip(runs, interleave(trials, _ROUNDS * bench.rounds, 2).values(), strict=True):
            calls = count_calls(run[name])
            results[name] = (*results.get(name, ()), seconds, calls["files"], calls["folders"])
    return results


def run(bench: Bench) -> Report:
    rows, targets = [], []
    for name, figures in in_new_process(_measure, bench).items():
        few, many = figures[:3], figures[3:]
        rows.append(
            [name, ms(few[0]), ms(many[0]), *(f"{each[n]:.0f}" for n in (1, 2) for each in (few, many))]
        )
        what = f"{name} after {MANY:,} restarts ÷ after {FEW}"
        targets += [Target(f"{what}, time", many[0] / few[0], 2)]
        targets += [Target(f"{what}, requests", sum(many[1:]) / sum(few[1:]), 2)]
    header = [f"{what} after {count:,}" for what in ("ms", "files", "folders") for count in (FEW, MANY)]
    return Report(Table(["", *header], rows), targets)
