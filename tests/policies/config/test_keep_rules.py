"""What every registered keep rule must do. A new rule is covered once `SAMPLES` can set it."""

from datetime import datetime, timedelta, timezone
from itertools import combinations

import pytest

from tierctl.policies.config.keep_rules import RULES, Keep
from tierctl.policies.config.keep_rules.rule import KeepCandidates
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory

SAMPLES = [2, "2d", {"step": 25}, {"metric": "loss", "mode": "min", "count": 2}]
"""Each rule gets the first of these values that its setting accepts."""
START = datetime(2026, 1, 30, tzinfo=timezone.utc)
CHECKPOINTS = [
    Manifest.model_construct(
        id=str(n), step=10 * n, time=START + timedelta(hours=17 * n), metrics={"loss": (5 * n) % 7}
    )
    for n in range(1, 8)
]


def configured(rule_type):
    for value in SAMPLES:
        try:
            return Keep(**{rule_type.key: value}).rules[0]
        except ValueError:
            continue
    pytest.skip(f"add a value for {rule_type.key} to SAMPLES")


def picks(rule, checkpoints):
    ids = {checkpoint.id for checkpoint in checkpoints}
    candidates = KeepCandidates(checkpoints, (), ids, Inventory({}).marks, timezone.utc, START)
    return {checkpoint.id for checkpoint, _ in rule.pick(candidates)}


@pytest.mark.parametrize("rule_type", RULES, ids=lambda rule_type: rule_type.key)
def test_a_pick_is_also_picked_from_every_subset_that_has_it(rule_type):
    """Otherwise a tier would copy a checkpoint and then delete it."""
    rule = configured(rule_type)
    picked = picks(rule, CHECKPOINTS)
    assert picked
    for size in range(len(CHECKPOINTS)):
        for subset in combinations(CHECKPOINTS, size):
            assert picked & {checkpoint.id for checkpoint in subset} <= picks(rule, subset)
