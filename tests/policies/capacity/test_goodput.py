"""The goodput of a policy, simulated and estimated, and what replicas in memory cost and save."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
from pytest import approx

from tierctl.policies.capacity.goodput import expected_goodput
from tierctl.policies.capacity.scenario import FailureModel, Scenario, Timing
from tierctl.policies.capacity.simulate.simulation import simulate
from tierctl.policies.config.load import load_policy

CONFIGS = Path(__file__).resolve().parents[3] / "configs"
TB, HOUR, MTBF = 10**12, 3600, 2.78 * 3600
RUN = Scenario(7 * TB, nodes=640, days=76, mtbf=MTBF, weights=TB)


def timing(scenario, every, lustre, **host):
    tiers = [
        {"name": "host", "driver": "memory", "path": "/host", **host},
        {"name": "lustre", "driver": "shared", "path": "/lustre", "every": lustre, "keep": {"last": 2}},
    ]
    return Timing(load_policy({"run": "run", "save": {"every": every}, "tiers": tiers}), scenario)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed", "days"),
    [
        ("reference.yaml", 0, 10),
        *(pytest.param("reference.yaml", seed, 76, marks=pytest.mark.long) for seed in range(5)),
        pytest.param("reference-lean.yaml", 0, 76, marks=pytest.mark.long),
    ],
)
def test_the_reference_reaches_95_percent_with_hourly_shared_and_daily_archived_copies(name, seed, days):
    case = Timing(load_policy(CONFIGS / name), replace(RUN, days=days))
    outcome = simulate(case, FailureModel(seed))
    assert outcome.goodput >= 0.95 and outcome.failures["node"] > 2 * days
    assert outcome.goodput == approx(expected_goodput(case, FailureModel(), MTBF), abs=0.005)
    written = [stay.tier for stay in outcome.history.stays if stay.sealed]
    assert written.count("lustre") <= 24 * days + 1  # The job's last checkpoint is extra.
    assert written.count("archive") <= days + 3
    assert not outcome.was_full and not any(outcome.given_up.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("every", "lustre", "replicas"), [("1h", "1h", 1), ("30m", "3h", 1), ("30m", "6h", 2)]
)
def test_the_estimate_agrees_with_a_simulation_given_the_failures_that_it_had(every, lustre, replicas):
    case = timing(RUN, every, lustre, replicas=replicas)
    outcome = simulate(case, FailureModel())
    failures = outcome.failures.total()
    seen = FailureModel(node_share=outcome.failures["node"] / failures)
    assert expected_goodput(case, seen, 76 * 24 * HOUR / failures) == approx(outcome.goodput, abs=0.015)


def test_a_lost_node_costs_a_checkpoint_whose_replicas_were_incomplete_but_not_the_one_before():
    scenario = Scenario(TB, nodes=4, days=2, mtbf=HOUR)  # A share takes 250 s to reach another node.
    outcome = simulate(timing(scenario, "10m", "1d", replicas=2), FailureModel(node_share=1, restart=0))
    from_memory = simulate(timing(scenario, "10m", "1d", replicas=2), FailureModel(node_share=0, restart=0))
    assert from_memory.worst_loss <= 600
    assert outcome.restarting > 8 * from_memory.restarting  # The new node fetches its share.
    calm = replace(scenario, days=10, mtbf=12 * HOUR)
    outcome = simulate(timing(calm, "10m", "1d", replicas=2), FailureModel(node_share=1, restart=0))
    assert 600 < outcome.worst_loss <= 600 + 250 and list(outcome.restores) == ["host"]
    assert outcome.history.peak("host") == 4 * TB


def test_replicas_do_not_outlive_as_many_lost_nodes():
    def restores(replicas):
        case = timing(replace(RUN, days=3, mtbf=2 * HOUR), "30m", "1h", replicas=replicas)
        return simulate(case, FailureModel(node_share=1, restart=HOUR)).restores

    assert restores(1)["lustre"] > restores(2)["lustre"] > restores(8)["lustre"] == 0


def test_a_save_stalls_for_its_own_share_and_waits_if_memory_lacks_room_for_the_replicas():
    def saving(capacity):
        case = timing(replace(RUN, days=0.5, mtbf=None), "2m", "1h", replicas=2, capacity=capacity)
        return fmean(stall.seconds for stall in simulate(case, FailureModel()).history.stalls)

    assert saving("44GB") == approx(7 * TB / 640 / 10e9)
    assert saving("43GB") > 100
