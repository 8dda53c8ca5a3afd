"""`size` and `simulate` count a base once, and weights at their own size."""

from pathlib import Path

import pytest
from pytest import approx

from support.components import train
from tierctl.policies.capacity.scenario import FailureModel, Scenario, Timing
from tierctl.policies.capacity.simulate.simulation import simulate
from tierctl.policies.capacity.sizing import Margins, size_tier
from tierctl.policies.config.load import load_policy

CONFIGS = Path(__file__).resolve().parents[3] / "configs"
TB, GB, HOUR = 10**12, 10**9, 3600
SIZES = ("--bytes", "100GB", "--weights-bytes", "70GB", "--frozen-bytes", "60GB")
LAST = {"keep": {"last": 2}}


def tiers_of(report):
    return {tier["name"]: tier for tier in report["tiers"]}


def test_the_lean_archive_is_at_most_a_fifth_of_the_reference(site):
    def archive(name):
        site.policy_file.write_text((CONFIGS / name).read_text())
        report = site.json(
            "size", "--params", "500B", "--optimizer", "adamw-mixed", "--nodes", 640, "--days", 76
        )
        assert report["fits"]
        return tiers_of(report)["archive"]

    lean, reference = archive("reference-lean.yaml"), archive("reference.yaml")
    assert (lean["copies_kept"], lean["weights_kept"], lean["bytes_kept"]) == (4, 77, 101 * TB)
    for figure in ("bytes_kept", "peak_bytes"):
        assert lean[figure] <= 0.2 * reference[figure]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("incremental", "keep_weights"),
    [(True, False), (False, True), (True, True)],
)
def test_a_real_run_stores_what_size_and_simulate_predict(site, incremental, keep_weights):
    lustre = LAST | ({"keep_weights": {"last": 4}} if keep_weights else {})
    archive = {"keep_weights" if keep_weights else "keep": {"last": 3}}
    save = {"every": "1h", "incremental": incremental}
    train(site.policy(save, host={}, nvme=LAST, lustre=lustre, archive=archive), range(1, 7))
    sized, (simulated,) = site.json("size", "--days", "6h"), site.json("simulate", "--days", "6h")
    for name in ("nvme", "lustre", "archive"):
        stored = sum(path.stat().st_size for path in site.root(name).rglob("part-*"))
        assert tiers_of(sized)[name]["bytes_kept"] == approx(stored, rel=0.001), name
        assert tiers_of(simulated)[name]["bytes_left"] == approx(stored, rel=0.001), name


def test_traffic_wear_cost_and_restores_count_what_each_tier_takes(site):
    lustre = {"keep": {"last": 2}, "keep_weights": {"last": 5}, "price": "1/GB", "capacity": "480GB"}
    site.policy(
        {"every": "1h", "incremental": True}, host={}, lustre=lustre, archive={"keep_weights": {"daily": 3}}
    )
    rates = "--rate", "lustre=1GB/s", "--rate", "archive=1GB/s"
    host, lustre, archive = site.json("size", *SIZES, *rates)["tiers"]
    assert (host["bytes_kept"], host["base_bytes"]) == (100 * GB, None)
    assert lustre["cost_per_month"] == approx(lustre["bytes_kept"] / GB) == 60 + 5 * 10 + 2 * 30
    assert (lustre["bytes_per_day"], lustre["dwpd"]) == (24 * 40 * GB, 2)
    assert (lustre["write_seconds"], lustre["restore_seconds"]) == (40, 100)
    assert (archive["copies_kept"], archive["bytes_kept"], archive["bytes_per_day"]) == (0, 90 * GB, 10 * GB)
    assert (archive["write_seconds"], archive["restore_seconds"]) == (10, 70)
    assert archive["work_at_risk_seconds"] is None


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--params 1B --optimizer adamw-fp32", (12, 4, None)),
        ("--params 1B --bytes-per-param 14", (14, 2, None)),
        ("--params 1B --bytes-per-param 12 --weights-bytes 4GB", (12, 4, None)),
        ("--params 10B --trainable 1B --optimizer adamw-mixed", (32, 20, 18)),
        ("--params 10B --trainable 1B --bytes-per-param 14", (32, 20, 18)),
    ],
)
def test_the_parameters_give_the_sizes(site, arguments, expected):
    report = site.json("size", *arguments.split(), policy=False)
    assert [report[key] for key in ("bytes", "weights_bytes", "frozen_bytes")] == [
        n and n * GB for n in expected
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--bytes 1TB", "like --weights-bytes"),
        ("--bytes 1TB --weights-bytes 2TB", "the weights (2 TB) cannot be larger than a checkpoint"),
        ("--bytes 3TB --weights-bytes 1TB --frozen-bytes 2TB", "cannot be larger than the weights"),
        ("--bytes 1TB --trainable 1M", "goes with --params"),
        ("--params 1B --optimizer adamw-fp32 --trainable 2B", "more than"),
        ("--params 1B --optimizer adamw-fp32 --frozen-bytes 1GB", "give --trainable"),
    ],
)
def test_sizes_that_are_missing_or_disagree_are_refused(site, arguments, words):
    site.policy(lustre=LAST | {"keep_weights": {"daily": 3}})
    assert words in site.cli("size", *arguments.split(), status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("name", "days"), [("reference-lean.yaml", 12), ("finetune.yaml", 1)])
def test_the_simulation_of_an_example_stays_just_within_its_size(name, days):
    scenario = Scenario(14 * GB, nodes=4, days=days, weights=5 * GB, frozen=3 * GB)
    case = Timing(load_policy(CONFIGS / name), scenario)
    history = simulate(case, FailureModel()).history
    for tier in case.policy.tiers:
        size = size_tier(case, tier, Margins())
        bound = (size.peak_bytes + (size.bytes_per_unarchived_day or 0)) * case.units(tier)
        assert 0.6 * bound <= history.peak(tier.name) <= bound, tier.name


@pytest.mark.slow
@pytest.mark.parametrize("archive", [{}, {"promote": "nightly", "keep_weights": {"hourly": 30}}])
def test_a_simulation_with_failures_and_a_small_tier_makes_its_report(site, archive):
    lustre = LAST | {"keep_weights": {"last": 4}, "capacity": "600GB"}
    nvme = LAST | {"capacity": "180GB"}  # Three checkpoints fit only if they share their base.
    site.policy({"every": "1h", "incremental": True}, host={}, nvme=nvme, lustre=lustre, archive=archive)
    options = "--days", 3, "--mtbf", "8h", "--tier-mtbf", "1d", "--report", "page.html"
    (result,) = site.json("simulate", *SIZES, *options)
    tiers = tiers_of(result)
    assert result["failures"]["node"] and not result["fresh_starts"]
    assert tiers["nvme"]["peak_bytes"] == 180 * GB and result["saves"] > 60
    assert (tiers["lustre"]["copies_left"], tiers["lustre"]["weights_only_left"]) == (2, 2)
    assert tiers["lustre"]["bytes_left"] == 160 * GB
    left = tiers["archive"]["copies_left"] * 40 + tiers["archive"]["weights_only_left"] * 10
    assert tiers["archive"]["bytes_left"] == (60 + left) * GB
    page = (site.folder / "page.html").read_text()
    assert "160 GB" in page and "/weights-" in page


@pytest.mark.parametrize("keep_weights", [{"hourly": 5}, {"last": 2, "daily": 3}])
def test_size_allows_for_the_two_sections_picking_different_checkpoints_of_a_day(site, keep_weights):
    policy = site.policy(
        {"every": "2h"}, host={}, lustre={"keep": {"daily": 2}, "keep_weights": keep_weights}
    )
    case = Timing(load_policy(policy), Scenario(GB, days=3, weights=GB))
    peak = simulate(case, FailureModel()).history.peak("lustre")
    assert peak <= size_tier(case, case.policy.tier("lustre"), Margins()).peak_bytes <= peak + GB


@pytest.mark.parametrize(("above", "promote"), [({}, "auto"), ({"nvme": LAST}, "nightly")])
def test_a_tier_for_weights_needs_room_for_the_checkpoints_that_pass_through_it(site, above, promote):
    lustre, archive = {"keep_weights": {"last": 2}}, {"promote": promote, "keep": {"daily": 2}}
    policy = load_policy(site.policy({"every": "4h"}, **above, lustre=lustre, archive=archive))
    case = Timing(policy, Scenario(10 * GB, days=3, weights=GB))
    size = size_tier(case, policy.tier("lustre"), Margins())
    assert size.bytes_kept == 2 * GB
    assert 10 * GB < simulate(case, FailureModel()).history.peak("lustre") <= size.peak_bytes
