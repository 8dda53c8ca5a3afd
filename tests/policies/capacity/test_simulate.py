import itertools
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx

import tierctl
from support.training import filled
from tierctl.policies.capacity.scenario import DAY, FailureModel, Scenario, Speed, Timing
from tierctl.policies.capacity.simulate.simulation import simulate
from tierctl.policies.capacity.sizing import Margins, size_tier
from tierctl.policies.config.load import load_policy
from tierctl.policies.planning.cadence import daly

pytestmark = pytest.mark.slow

REFERENCE = Path(__file__).resolve().parents[3] / "configs" / "reference.yaml"
TB, HOUR = 10**12, 3600
JOB = Scenario(TB, nodes=100, days=10)
DRIVERS = {"host": "memory", "nvme": "local", "lustre": "shared", "archive": "shared"}
LAST = {"keep": {"last": 2}}


def timing(scenario, every="1h", **tiers):
    entries = [
        {"name": name, "driver": DRIVERS[name], "path": f"/{name}", **own} for name, own in tiers.items()
    ]
    return Timing(load_policy({"run": "run", "save": {"every": every}, "tiers": entries}), scenario)


def test_the_best_goodput_lies_near_dalys_interval():
    scenario = replace(JOB, days=30, stall=120, mtbf=4 * HOUR)
    best = daly(scenario.stall, scenario.mtbf)
    goodputs = {
        factor: simulate(timing(scenario, f"{factor * best}s", lustre=LAST), FailureModel(restart=0)).goodput
        for factor in (1 / 4, 1 / 2, 1, 2, 4)
    }
    assert max(goodputs, key=goodputs.get) == 1
    assert 1 - goodputs[1] == approx(2 * scenario.stall / best, rel=0.15)


def test_the_reference_run_takes_up_what_size_says():
    case = Timing(load_policy(REFERENCE), Scenario(7 * TB, nodes=640, days=76))
    history = simulate(case, FailureModel()).history
    for tier in case.policy.tiers:
        size = size_tier(case, tier, Margins())
        steady = max(used for time, used in history.occupancy(tier.name) if (time - history.start).days)
        assert steady == size.peak_bytes * case.units(tier)
        assert history.peak(tier.name) == steady + (size.bytes_per_unarchived_day or 0)  # The first night.
    assert (history.peak("lustre"), history.peak("archive")) == (35 * TB, 78 * 7 * TB)


@pytest.mark.parametrize(
    ("lustre", "archive"),
    [
        ({"keep": {"last": 3, "hourly": 6, "daily": 4}}, {"keep": {"daily": 3, "weekly": 2}}),
        ({"every": "4h", "keep": {"within": "1d"}}, {"promote": "nightly"}),
        ({"keep": {"last": 1}}, {"promote": "nightly", "keep": {"last": 6}}),
        ({"keep": {"last": 2}}, {"promote": "nightly", "keep": {"hourly": 30}}),
        (
            {"keep": {"best": {"metric": "loss", "mode": "min", "count": 3}}},
            {"keep": {"milestones": {"step": 90_000}}},
        ),
        ({"every": "6h"}, {"promote": "manual"}),
    ],
)
def test_size_gives_a_close_upper_bound_for_any_rules(lustre, archive):
    case = timing(replace(JOB, days=8), "40m", host={}, lustre=lustre, archive=archive)
    history = simulate(case, FailureModel()).history
    for tier in case.policy.tiers:
        copies, bound = history.peak(tier.name) / TB, size_tier(case, tier, Margins()).copies_at_peak
        assert copies <= bound <= 1.5 * copies + 2, tier.name
        assert worst_lag(history, tier.name) <= size_tier(case, tier, Margins()).work_at_risk_seconds, (
            tier.name
        )


def worst_lag(history, tier):
    """The most seconds of training that the tier was behind, just before a newer copy was sealed."""
    saved, newest, worst = {stall.step: stall.time for stall in history.stalls}, 0, 0
    for stay in sorted((s for s in history.stays if s.tier == tier and s.sealed), key=lambda s: s.sealed):
        if stay.step > newest:
            trained = min(stay.sealed, saved[max(saved)]) - saved.get(newest, history.start)
            stalls = sum(s.seconds for s in history.stalls if newest <= s.step and s.time < stay.sealed)
            newest, worst = stay.step, max(worst, trained.total_seconds() - stalls)
    return worst


@pytest.mark.parametrize(
    "tiers",
    [
        {
            "nvme": {"capacity": "2TB"},
            "lustre": {"every": "3h"},
            "archive": {"promote": "nightly", "keep": {"daily": 5}},
        },
        {"nvme": {"keep": {"last": 2, "daily": 3}}, "lustre": {"every": "4h", "capacity": "40TB"}},
        {"host": {}, "lustre": {}, "archive": {"promote": "nightly", "every": "2h"}},
    ],
)
def test_hiding_the_retired_copies_from_the_planner_changes_nothing(monkeypatch, tiers):
    case = timing(replace(JOB, days=8, mtbf=9 * HOUR), "40m", **tiers)
    failure_model = FailureModel(node_share=0.1, tier_mtbf=3 * DAY)
    quick = simulate(case, failure_model)
    monkeypatch.setattr("tierctl.policies.capacity.simulate.storage._RETIRE_EVERY", 10**9)
    assert quick == simulate(case, failure_model)


def test_a_real_run_keeps_the_copies_that_its_simulation_does(site):
    keep = {"last": 2, "milestones": {"step": 50}}
    policy = site.policy(
        {"every": "10 steps"}, host={}, nvme=LAST, lustre={"every": "20 steps", "keep": keep}
    )
    with tierctl.Checkpointer(policy) as ckpt:
        for step in filter(ckpt.due, range(1, 131)):
            ckpt.save(step, filled(step))
            ckpt.wait()
    case = Timing(load_policy(policy), Scenario(1000, days=130 * 60 / DAY, step_time=60, stall=1e-4))
    history, journal = simulate(case, FailureModel()).history, site.json("log")
    for tier in ("host", "nvme", "lustre"):
        events = [e for e in journal if e["tier"] == tier]
        stays = [stay for stay in history.stays if stay.tier == tier]
        assert [stay.step for stay in stays] == [e["step"] for e in events if e["action"] != "delete"]
        assert [stay.step for stay in stays if not stay.ended] == site.steps(tier)
        counts = itertools.accumulate(-1 if e["action"] == "delete" else 1 for e in events)
        assert history.peak(tier) == max(counts) * 1000


def test_a_lost_node_costs_what_had_not_left_the_nodes_unless_they_have_replicas():
    def outcome_of(node_share, **host):
        case = timing(replace(JOB, mtbf=12 * HOUR), "30m", host=host, lustre={"every": "6h", **LAST})
        return simulate(case, FailureModel(node_share=node_share))

    process, node, replicated = outcome_of(0), outcome_of(1), outcome_of(1, replicas=2)
    assert process.failures["process"] == node.failures["node"] > 10
    assert (list(process.restores), list(node.restores)) == (["host"], ["lustre"])
    assert process.worst_loss <= HOUR / 2 < node.worst_loss <= 7 * HOUR
    assert process.goodput == approx(replicated.goodput, abs=0.005) and node.goodput < process.goodput - 0.1
    for outcome in (process, node):
        assert outcome.useful + outcome.lost + outcome.saving + outcome.restarting == approx(10 * DAY)


def test_a_job_starts_over_only_if_nothing_is_left_and_waits_out_an_outage():
    scenario, failure_model = (
        replace(JOB, mtbf=6 * HOUR),
        FailureModel(node_share=1, tier_mtbf=DAY, outage=6 * HOUR),
    )
    assert simulate(timing(scenario, nvme=LAST), failure_model).fresh_starts > 10
    archive = {"promote": "nightly", "training_access": False, "keep": {"daily": 9}}
    outcome = simulate(timing(scenario, nvme=LAST, lustre=LAST, archive=archive), failure_model)
    assert not outcome.fresh_starts and "archive" not in outcome.restores and outcome.restarting > 6 * HOUR


def test_copies_pile_up_while_a_tier_is_down_and_give_way_when_room_runs_out():
    def outcome_of(**nvme):
        case = timing(JOB, host={"capacity": "20GB"}, nvme=LAST | nvme, lustre={})
        return simulate(case, FailureModel(tier_mtbf=3 * DAY, outage=12 * HOUR))

    roomy, tight = outcome_of(), outcome_of(capacity="50GB")
    assert roomy.failures["tier"] and roomy.history.peak("nvme") >= 12 * TB and not roomy.given_up["nvme"]
    assert tight.history.peak("nvme") == 5 * TB and tight.given_up["nvme"]
    assert roomy.history.peak("lustre") - tight.history.peak("lustre") == tight.given_up["nvme"] * TB
    assert tight.goodput == roomy.goodput > 0.999


def test_saves_wait_for_memory_when_they_outrun_the_drain():
    slow = replace(JOB, days=1, speeds={"lustre": Speed(TB / 1200, TB, "given")})
    outcome = simulate(timing(slow, "5m", host={"capacity": "20GB"}, lustre=LAST), FailureModel())
    assert outcome.history.peak("host") == 2 * TB and outcome.goodput < 0.55


def test_the_command_compares_policies_and_intervals_under_the_same_failures(site):
    other = site.folder / "other.yaml"
    other.write_text(site.policy({"every": "1h"}, lustre=LAST).read_text())
    site.policy({"every": "1h", "mtbf": "9h"}, host={}, lustre=LAST)
    options = [
        "run.yaml",
        other,
        "--bytes",
        "1TB",
        "--nodes",
        8,
        "--days",
        3,
        "--mtbf",
        "6h",
        "--every",
        "2h,auto",
    ]
    reports = site.json("simulate", *options, policy=False)
    assert [report["every"] for report in reports] == ["2h", "auto"] * 2
    assert all(report["failures"] == reports[0]["failures"] for report in reports)
    assert reports[1]["goodput"] > reports[3]["goodput"] > reports[2]["goodput"]
    assert all(max(tier["occupancy"]) == tier["peak_bytes"] for tier in reports[0]["tiers"])
    assert reports == site.json("simulate", *options, policy=False)
    assert reports != site.json("simulate", *options, "--seed", 1, policy=False)
    assert f"{reports[0]['goodput']:.2%}" in site.cli("simulate", *options, policy=False).stdout
    assert "fewer --days" in site.cli("simulate", "--bytes", "1GB", "--every", "1s", status=2).stderr
    assert not site.root("lustre").exists()
