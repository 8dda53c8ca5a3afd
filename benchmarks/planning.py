"""Measures how the time to make one plan grows with the number of checkpoints."""

import math
import time
from datetime import datetime, timedelta, timezone
from functools import partial

from benchmarks.harness import Bench, Figures, Report, Table, Target, interleave, ms
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.planner import plan
from tierctl.tiers.format.manifest import Digest, Line, Manifest
from tierctl.tiers.format.marks import Annotation, Mark, Pin, Start
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.layout import Generation, Position, checkpoint_id

COUNTS = (1_000, 10_000, 100_000)
BEGIN = datetime(2026, 1, 1, tzinfo=timezone.utc)
SAVE_EVERY = timedelta(minutes=10)

EVERY_RULE = {
    "last": 3,
    "hourly": 48,
    "daily": 76,
    "weekly": 52,
    "monthly": 24,
    "within": "2d",
    "best": [{"metric": "loss", "mode": "min", "count": 5}, {"metric": "score", "mode": "max", "wait": "6h"}],
    "milestones": {"step": 10_000, "tokens": "100B"},
}
POLICY = {
    "run": "benchmark",
    "timezone": "Europe/Paris",
    "tiers": [
        {"name": "nvme", "driver": "local", "path": "/nvme", "keep": {"last": 2}},
        {"name": "lustre", "driver": "shared", "path": "/lustre", "every": "1h", "keep": EVERY_RULE},
        {"name": "archive", "driver": "shared", "path": "/archive", "promote": "nightly", "keep": EVERY_RULE},
    ],
}


def unpruned_run(count: int) -> dict[str, Listing]:
    """Returns the listings after 100 jobs that each lost two saves. The archive has every second save."""
    checkpoints: list[Manifest] = []
    marks: list[Mark] = []
    line: Line = ()
    for index in range(count):
        job, sequence = divmod(index, count // 100)
        generation = Generation(job + 1, "00000000")
        if sequence == 0:
            line = (*line, checkpoints[-3].position) if checkpoints else ()
            marks.append(Start(generation=generation, line=line, by="job"))
        step = 100 * (index - 2 * job + 1)
        id = checkpoint_id(step, Position(generation, sequence + 1))
        checkpoint = Manifest(
            run="benchmark",
            id=id,
            step=step,
            time=BEGIN + index * SAVE_EVERY,
            metrics={"loss": index * 7919 % 1009, "tokens": step * 4_000_000},
            bytes=10**9,
            parts=(Digest(0, 0),),
        )
        checkpoints.append(checkpoint.model_copy(update={"line": line}))
        if index % 10 == 0:
            marks.append(Annotation(checkpoint=id, metrics={"score": index * 31 % 997}, revision=1))
        if index % 100 == 0:
            marks.append(Pin(checkpoint=id, label=f"release-{index}"))
    copies = {"nvme": checkpoints[-2:], "lustre": checkpoints, "archive": checkpoints[::2]}
    by_name = {mark.name: mark for mark in marks}
    return {tier: Listing({c.id: c for c in held}, marks=by_name) for tier, held in copies.items()}


def seconds_to_plan(policy: Policy, listings: dict[str, Listing], now: datetime) -> float:
    began = time.perf_counter()
    plan(policy, Inventory(listings), now)
    return time.perf_counter() - began


def _trial(policy: Policy, count: int) -> Figures:
    return (seconds_to_plan(policy, unpruned_run(count), BEGIN + count * SAVE_EVERY),)


def run(bench: Bench) -> Report:
    policy = Policy.model_validate(POLICY)
    results = interleave({f"{count:,}": partial(_trial, policy, count) for count in COUNTS}, bench.rounds)
    seconds = {count: figures[0] for count, figures in zip(COUNTS, results.values(), strict=True)}
    rows = [[f"{count:,}", ms(time), f"{time / count * 1e6:.1f}"] for count, time in seconds.items()]
    fewest, *_, most = [time / (count * math.log(count)) for count, time in seconds.items()]
    targets = [
        Target("a plan for 10,000 checkpoints", seconds[10_000], 1, " s"),
        Target("its growth from 1,000 to 100,000 ÷ that of n log n", most / fewest, 1),
    ]
    return Report(Table(["checkpoints", "one plan, ms", "each, µs"], rows), targets)
