from pathlib import Path

import pytest
from pytest import approx

import tierctl
from support.training import filled
from tierctl.policies.planning.cadence import observed_mtbf

TB, GB, HOUR = 1e12, 1e9, 3600
REFERENCE = Path(__file__).resolve().parents[2] / "configs" / "reference.yaml"


def size(site, *arguments, **tiers):
    if tiers:
        site.policy({"every": tiers.pop("every", "1h")}, **tiers)
    report = site.json("size", *arguments, policy=site.policy_file.exists())
    return report | {tier["name"]: tier for tier in report["tiers"]}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--params", "70B", "--bytes-per-param", 12], 0.84 * TB),
        (["--params", "70e9", "--bytes-per-param", 16], 1.12 * TB),
        (["--params", "500B", "--bytes-per-param", 14], 7 * TB),
        (["--params", "500B", "--optimizer", "adamw-mixed"], 7 * TB),
        (["--params", "1.5b", "--bytes-per-param", 0.5], 0.75 * GB),
    ],
)
def test_the_size_of_a_checkpoint_needs_no_policy(site, arguments, expected):
    assert size(site, *arguments)["bytes"] == approx(expected)


def test_three_kept_and_one_being_written_every_hour(site):
    options = ["--bytes", "7TB", "--flash", "lustre=84TB", "--window", "300s", "--headroom", "25%"]
    lustre = size(site, *options, lustre={"keep": {"last": 3}})["lustre"]
    assert (lustre["peak_bytes"], lustre["capacity_needed"]) == (28 * TB, 35 * TB)
    assert lustre["write_needed"] == approx(23.3 * GB, rel=0.002)
    assert (lustre["bytes_per_day"], lustre["dwpd"]) == (168 * TB, 2)


def test_a_daily_archive_and_what_it_costs(site):
    archive = {"promote": "nightly", "keep": {"daily": 76}, "price": "$0.002/GB-month"}
    tiers = {"lustre": {"keep": {"last": 3}}, "archive": archive}
    archive = size(
        site, "--bytes", "7.5TB", "--days", 76, "--rate", "archive=7.5GB/s", "--stall", "1m", **tiers
    )["archive"]
    assert (archive["bytes_kept"], archive["bytes_per_day"]) == (570 * TB, 7.5 * TB)
    assert archive["cost_per_month"] == approx(1140)
    assert archive["cost"] == approx(1140 / 2 * 76 / 30.44, rel=0.05)  # It fills evenly.
    assert archive["work_at_risk_seconds"] == approx(24 * HOUR + HOUR + 60 + 1000)


def test_a_synchronous_save_and_its_restore_by_six_replicas(site):
    options = ["--bytes", "13.8TB", "--rate", "lustre=273GB/s", "--data-parallel", 6]
    report = size(site, *options, "--no-broadcast", every="4h", lustre={"keep": {"last": 3}})
    lustre = report["lustre"]
    assert report["stall_seconds"] == lustre["write_seconds"] == approx(50.5, abs=0.05)
    assert lustre["time_share"] == approx(0.0035, abs=0.00005)
    assert lustre["read_needed"] == approx(1.64 * TB, rel=0.002)
    assert lustre["read_needed_with_broadcast"] == approx(lustre["read_needed"] / 6)
    assert lustre["restore_seconds"] == approx(6 * 50.55, rel=0.001)

    shared = size(site, *options)["lustre"]  # As ckpt.restore does it.
    assert shared["restore_seconds"] == approx(50.55, rel=0.001)
    assert shared["read_needed"] == approx(273 * GB)
    assert shared["read_needed_without_broadcast"] == lustre["read_needed"]
    shown = site.cli("size", *options).stdout
    assert "without broadcast  1.64 TB/s" in shown and "with broadcast" not in shown


def test_replicas_slow_a_simulated_restart_only_where_each_reads_it_all(site):
    site.policy(lustre={"keep": {"last": 3}})
    options = ["--bytes", "1TB", "--rate", "lustre=100GB/s", "--days", 2, "--mtbf", "6h", "--restart", 0]
    alone, shared, each = (
        site.json("simulate", *options, *more)[0]["restarting_seconds"]
        for more in ([], ["--dp", 6], ["--dp", 6, "--no-broadcast"])
    )
    assert 0 < alone == shared and each == approx(6 * alone)


def test_dalys_interval_and_the_mtbf_of_a_real_run(site):
    options = ["--bytes", "1TB", "--stall", "60s", "--mtbf", "48h"]
    assert size(site, *options)["daly_seconds"] / HOUR == approx(1.26, abs=0.005)
    assert "Daly's interval is 75.9 min" in site.cli("size", *options, policy=False).stdout
    assert observed_mtbf(54 * 24 * HOUR, 466) / HOUR == approx(2.78, abs=0.005)


def test_the_reference_run_fits(site):
    site.policy_file.write_text(REFERENCE.read_text())
    report = size(site, "--params", "500B", "--bytes-per-param", 14, "--nodes", 640, "--days", 76)
    assert report["fits"] and report["host"]["peak_bytes"] == 4 * 7 * TB / 640
    assert (report["lustre"]["peak_bytes"], report["archive"]["copies_kept"]) == (28 * TB, 77)


def test_it_says_what_does_not_fit_and_takes_no_assumption_for_proof(site):
    tiers = {
        "host": {"capacity": "10GB"},
        "nvme": {"capacity": "100GB", "keep": {"last": 2}, "replicas": 2},
        "lustre": {"capacity": "9TB", "bandwidth": "1MB/s", "rto": "1m"},
        "archive": {"keep": {"last": 1}, "rto": "1s"},
    }
    report = size(site, "--bytes", "2TB", "--nodes", 100, "--rate", "lustre=100GB/s,10GB/s", **tiers)
    expected = [
        '"host": one checkpoint is 20 GB on each node, and its capacity is 10 GB, so saves would skip',
        '"nvme" needs 160 GB on each node for 4 copies',
        '"lustre" keeps more and more copies',
        '"lustre" needs 556 MB/s, and bandwidth allows 100 MB/s',
        '"lustre" takes 3.3 min to restore from, and its rto is 60 s',
    ]
    assert not report["fits"] and report["lustre"]["peak_bytes"] is None
    for words, problem in zip(expected, report["problems"], strict=True):
        assert words in problem
    shown = site.cli("size", "--bytes", "2TB", "--nodes", 100).stdout
    assert "no limit" in shown and 'does not fit: tier "nvme"' in shown


def test_a_real_checkpoint_and_a_bench_supply_its_figures(site):
    with tierctl.Checkpointer(site.policy(host={}, lustre={"keep": {"last": 2}})) as ckpt:
        ckpt.save(1, filled(1, 100_000))
    site.cli("bench", "--size", "3MB", "--to", "site.json")
    measured = site.json("bench", "--size", "3MB", "--to", "site.json")["tiers"]
    report = size(site, "--bench", "site.json")
    assert report["bytes"] == site.json("ls")[0]["bytes"]
    assert report["stall_seconds"] == site.json("status")["pacing"]["cost_seconds"]
    assert (report["lustre"]["write_rate"], report["lustre"]["rate_basis"]) == (
        measured[1]["write_rate"],
        "measured",
    )
    assert report["lustre"]["dwpd"] == report["lustre"]["bytes_per_day"] / measured[1]["total"]
    two = size(site, "--bench", "site.json", "--bench", "site.json", "--nodes", 2)
    assert [tier["read_rate"] for tier in two["tiers"]] == [
        measured[0]["read_rate"],
        2 * measured[1]["read_rate"],
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--params", "7B"], "goes with one of --bytes-per-param and --optimizer"),
        (["--params", "7B", "--bytes", "1TB"], "only one of"),
        (["--params", "7B", "--optimizer", "adam"], "adamw-mixed"),
        (["--params", "7B", "--bytes-per-param", "nan"], "above zero"),
        (["--bytes", "1TB", "--days", "0"], "--days"),
        (["--bytes", "1TB", "--rate", "luster=1GB/s"], 'did you mean "lustre"'),
        (["--bytes", "1TB", "--rate", "lustre=10Gbps"], "not a rate in bytes"),
        (["--bytes", "1TB", "--headroom", "20"], "like 20%"),
        (["--bytes", "1TB", "--bench", "run.yaml"], "tierctl bench --to"),
    ],
)
def test_bad_options_are_named(site, arguments, words):
    site.policy(lustre={})
    assert words in site.cli("size", *arguments, status=2).stderr


def test_steps_and_milestones_need_to_be_turned_into_time(site):
    site.policy({"every": "100 steps"}, nvme={}, lustre={"keep": {"milestones": {"tokens": "10B"}}})
    assert "--step-time" in site.cli("size", "--bytes", "1TB", status=2).stderr
    options = ["--bytes", "1TB", "--step-time", "8.64s", "--days", 10]
    assert "--per-step tokens=N" in site.cli("size", *options).stderr
    report = size(site, *options, "--per-step", "tokens=2M")
    assert (report["interval_seconds"], report["lustre"]["copies_kept"]) == (864, 21)
