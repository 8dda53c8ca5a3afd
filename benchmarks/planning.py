"""How long one plan takes, by the number of checkpoints. Run: python benchmarks/planning.py"""

import statistics
import time
from datetime import datetime, timedelta, timezone

from tierctl.policies.planner import plan
from tierctl.policies.schema import Policy
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.layout import Generation, Position, checkpoint_id
from tierctl.tiers.manifest import Digest, Line, Manifest
from tierctl.tiers.marks import Annotation, Mark, Pin, Start

REPEATS = {1_000: 9, 10_000: 5, 100_000: 3}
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
    """The shared tier has every checkpoint and the archive every other; 100 jobs each went back two."""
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


def measure() -> dict[int, float]:
    """The median seconds for each number of checkpoints."""
    policy, medians = Policy.model_validate(POLICY), {}
    for count, repeats in REPEATS.items():
        listings, now = unpruned_run(count), BEGIN + count * SAVE_EVERY
        medians[count] = statistics.median(seconds_to_plan(policy, listings, now) for _ in range(repeats))
    return medians


if __name__ == "__main__":
    for count, seconds in measure().items():
        print(f"{count:7,} checkpoints {seconds * 1e3:8.1f} ms {seconds / count * 1e6:6.1f} us each")
