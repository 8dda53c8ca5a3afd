"""Reads the files of `bench --to`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tierctl.engine.operations.bench import BenchResult
from tierctl.errors import UsageError
from tierctl.policies.capacity.scenario import Speed
from tierctl.policies.config.schema import Policy


def measured_speeds(paths: list[Path], policies: Sequence[Policy]) -> dict[str, Speed]:
    """Nodes that measured at once share a shared tier's speed, and wait for the slowest on their own."""
    results = [tier for path in paths for tier in _read(path)]
    speeds = {}
    for tier in (tier for policy in policies for tier in policy.tiers):
        own = [
            (r.write_rate, r.read_rate)
            for r in results
            if r.name == tier.name and r.write_rate and r.read_rate
        ]
        if own:
            write, read = (
                min(rates) if tier.per_node else math.fsum(rates) for rates in zip(*own, strict=True)
            )
            speeds[tier.name] = Speed(write, read, "measured")
    if paths and not speeds:
        raise UsageError(f"--bench: {paths[0]} has measured none of the policy's tiers")
    return speeds


def drive_sizes(benches: list[Path] | None) -> dict[str, int]:
    return {tier.name: tier.total for path in benches or () for tier in _read(path) if tier.total}


def _read(path: Path) -> list[BenchResult]:
    try:
        tiers = TypeAdapter(list[BenchResult]).validate_python(json.loads(path.read_bytes())["tiers"])
        if not all(
            1 <= (rate or 1) < math.inf for t in tiers for rate in (t.write_rate, t.read_rate, t.total)
        ):
            raise ValueError
        return tiers
    except OSError as error:
        raise UsageError(f"--bench: cannot read {path}: {error.strerror}") from None
    except (ValidationError, ValueError, LookupError, TypeError):
        raise UsageError(f'--bench: {path} is not what "tierctl bench --to" writes') from None
