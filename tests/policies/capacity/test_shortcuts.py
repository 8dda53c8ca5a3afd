"""A simulation has the same outcome whether or not the planner sees every save and every copy."""

from pathlib import Path
from random import Random

import pytest

from tierctl.policies.capacity.scenario import DAY, FailureModel, Scenario, Speed, Timing
from tierctl.policies.capacity.simulate import plan_cache, storage
from tierctl.policies.capacity.simulate.simulation import simulate
from tierctl.policies.config.load import load_policy
from tierctl.policies.planning import scheduler

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).resolve().parents[3] / "configs"
TB, HOUR = 10**12, 3600


def assert_same_without_shortcuts(monkeypatch, case, failure_model):
    quick = simulate(case, failure_model)
    monkeypatch.setattr(storage.Storage, "intervals_served", lambda self: None)
    monkeypatch.setattr(storage, "archives_by_day", lambda policy, listings: {})
    monkeypatch.setattr(plan_cache.CachingScheduler, "_plan", scheduler.Scheduler._plan)
    planned = simulate(case, failure_model)
    assert quick.history.stays == planned.history.stays
    assert quick == planned


@pytest.mark.parametrize(
    ("name", "days"),
    [
        ("reference.yaml", 1),
        pytest.param("reference.yaml", 10, marks=pytest.mark.long),
        pytest.param("reference-lean.yaml", 10, marks=pytest.mark.long),
    ],
)
def test_the_reference_policies(monkeypatch, name, days):
    scenario = Scenario(7 * TB, nodes=640, days=days, mtbf=2.78 * HOUR, weights=TB)
    assert_same_without_shortcuts(monkeypatch, Timing(load_policy(CONFIGS / name), scenario), FailureModel())


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 30))])
def test_random_policies(monkeypatch, seed):
    choose = Random(seed).choice
    keeps = [{"last": 1}, {"last": 3}, {"daily": 8}, {"last": 2, "hourly": 4}, {"daily": 2, "weekly": 2}]
    tiers = [
        {"driver": "memory", "replicas": choose([1, 2]), "keep": {"last": choose([1, 2])}}
        | choose([{}, {}, {"capacity": "60GB"}]),
        {"driver": "local", "every": choose(["5h", "12h", "20000 steps"]), "keep": choose(keeps)}
        | choose([{}, {"capacity": "50GB"}, {"replicas": 2}]),
        {"driver": "shared", "every": choose(["6h", "1d"]), "keep": choose(keeps[:2])}
        | choose([{}, {}, {"keep_weights": {"last": 4}}]),
        {"driver": "shared", "promote": "nightly", "training_access": choose([False, False, True])}
        | choose([{"keep": choose(keeps)}, {"keep": {"daily": 8}}, {"keep_weights": {"daily": 9}}]),
    ]
    policy = {
        "run": "run",
        "timezone": choose(["UTC", "Asia/Kolkata"]),
        "save": {"every": "50m", "incremental": choose([False, False, True])},
        "tiers": [{"name": f"t{n}", "path": f"/{n}", **tier} for n, tier in enumerate(tiers)],
    }
    speeds = choose([{}, {"t2": Speed(TB / (2 * HOUR), TB, "given")}])
    scenario = Scenario(TB, 100, days=10, mtbf=9 * HOUR, speeds=speeds, weights=TB // 4, frozen=TB // 8)
    failure_model = FailureModel(seed, tier_mtbf=choose([None, 4 * DAY]), outage=5 * HOUR)
    assert_same_without_shortcuts(monkeypatch, Timing(load_policy(policy), scenario), failure_model)


def test_the_reference_run_needs_the_planner_for_few_of_its_saves(monkeypatch):
    plans, plan = [], scheduler.plan
    monkeypatch.setattr(scheduler, "plan", lambda *arguments: plans.append(1) or plan(*arguments))
    case = Timing(load_policy(CONFIGS / "reference.yaml"), Scenario(7 * TB, nodes=640, days=4))
    saves = len(simulate(case, FailureModel()).history.stalls)
    assert 0 < len(plans) < saves / 8
