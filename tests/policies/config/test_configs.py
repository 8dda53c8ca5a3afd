"""The example policies load, and say what their comments promise."""

from pathlib import Path

import pytest

from tierctl.policies.config.load import load_policy
from tierctl.policies.config.schema import Best, Keep
from tierctl.policies.config.units import Interval

CONFIGS = Path(__file__).resolve().parents[3] / "configs"
LAST_ONE, LAST_TWO = Keep(last=1), Keep(last=2)
TIERS = {
    "finetune.yaml": [
        ("memory", "auto", LAST_ONE),
        ("local", "auto", Keep(last=3)),
        ("s3", "auto", LAST_TWO),
    ],
    "laptop.yaml": [
        ("memory", "auto", LAST_ONE),
        ("local", "auto", Keep(last=3, daily=7, best=Best(metric="val_loss", mode="min"))),
    ],
    "node.yaml": [
        ("memory", "auto", LAST_ONE),
        ("local", "auto", LAST_TWO),
        ("shared", "auto", Keep(last=3, best=Best(metric="val_loss", mode="min", count=2))),
        ("s3", "auto", Keep(daily=7, weekly=8)),
    ],
    "reference.yaml": [
        ("memory", "auto", LAST_ONE),
        ("local", "auto", LAST_TWO),
        ("lustre", "auto", Keep(last=3)),
        ("s3", "nightly", Keep(daily=77)),
    ],
}
TIERS["reference-lean.yaml"] = [*TIERS["reference.yaml"][:3], ("s3", "nightly", Keep(weekly=4))]


@pytest.mark.parametrize("name", sorted({*TIERS, *(path.name for path in CONFIGS.glob("*.yaml"))}))
def test_each_policy_has_the_tiers_that_it_describes(name):
    tiers = load_policy(CONFIGS / name).tiers
    assert [(tier.driver, tier.promote, tier.rules) for tier in tiers] == TIERS[name]


def test_the_laptop_keeps_its_checkpoints_beside_the_policy():
    assert load_policy(CONFIGS / "laptop.yaml").home.path == str(CONFIGS / "checkpoints")


def test_the_node_finds_its_shared_tier_through_a_variable_that_is_optional(monkeypatch):
    monkeypatch.delenv("CKPT_SHARED", raising=False)
    assert load_policy(CONFIGS / "node.yaml").home.path == "/mnt/shared/ckpt"
    monkeypatch.setenv("CKPT_SHARED", "/nfs/lab")
    assert load_policy(CONFIGS / "node.yaml").home.path == "/nfs/lab"


@pytest.mark.parametrize("name", ["reference.yaml", "reference-lean.yaml"])
def test_the_reference_has_memory_for_three_replicated_checkpoints_and_shares_one_an_hour(name):
    policy = load_policy(CONFIGS / name)
    assert (policy.save.every, policy.tier("lustre").every) == (Interval(seconds=180), Interval(seconds=3600))
    assert policy.tier("host").capacity // (policy.tier("host").replicas * 7e12 / 640) == 3
