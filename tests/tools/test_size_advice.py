"""`tierctl size` shows the goodput, and the lines of a better policy with their gain and cost."""

import pytest
import yaml
from pytest import approx

import tierctl
from tierctl.tools.starter_policy import TierPaths, starter_policy

CLUSTER = ("--bytes", "7TB", "--nodes", 640, "--mtbf", "2.78h", "--step-time", "10s")
LAST = {"keep": {"last": 2}}


def apply_printed_lines(site, output):
    """Edits the policy as a user would, from the text alone."""
    lines = [line[2:] for line in output.partition("these lines")[2].splitlines() if line.startswith("  ")]
    first_tier = next(index for index, line in enumerate(lines) if line.startswith("-"))
    policy = yaml.safe_load(site.policy_file.read_text())
    policy["save"] |= yaml.safe_load("\n".join(lines[:first_tier]))["save"]
    for line in (line for line in lines if "# remove" in line):
        del policy["save"][line.split()[-1]]
    for change in yaml.safe_load("\n".join(lines[first_tier:])):
        if tier := next((tier for tier in policy["tiers"] if tier["name"] == change["name"]), None):
            tier |= change
        else:
            policy["tiers"].insert(0, change)
    site.policy_file.write_text(yaml.safe_dump(policy))


@pytest.mark.parametrize(
    ("save", "memory"),
    [
        ({"every": "1h"}, {"host": {"capacity": "24GB"}}),
        ({"every": "360 steps"}, {"host": {}}),
        ({"every": "auto", "mtbf": "3h", "min_interval": "1h"}, {"host": {"capacity": "1GB"}}),
        ({"every": "1h"}, {}),
    ],
)
def test_the_printed_lines_give_the_promised_goodput_without_more_writes(site, save, memory):
    site.policy(save, **memory, nvme=LAST, lustre=LAST)
    before = site.json("size", *CLUSTER)
    apply_printed_lines(site, site.cli("size", *CLUSTER).stdout)
    after = site.json("size", *CLUSTER)
    assert before["goodput"] < 0.81 and after["goodput"] > 0.95
    assert (after["goodput"], after["tiers"]) == (before["advice"]["goodput"], before["advice"]["tiers"])
    assert after["fits"] and after["advice"] is None
    for then, now in zip(after["tiers"][-2:], before["tiers"][-2:], strict=True):
        assert then["bytes_per_day"] == now["bytes_per_day"]


def test_it_names_the_cost_in_memory_and_wear(site):
    site.policy({"every": "1h"}, host={}, nvme=LAST, lustre=LAST)
    output = site.cli("size", *CLUSTER, "--flash", "nvme=3.84TB").stdout
    assert 'tier "host" then needs 43.8 GB of memory on each node, now 21.9 GB' in output
    assert 'tier "nvme" is then written 262 GB a day (0.0684 DWPD) on each node, as now' in output
    assert "--flash nvme=SIZE" in site.cli("size", *CLUSTER).stderr


def test_it_advises_no_replicas_that_the_memory_cannot_hold_or_that_gain_nothing(site):
    site.policy({"every": "1h"}, host={}, lustre=LAST)

    def advised(*options):
        return {change["key"] for change in site.json("size", *CLUSTER, *options)["advice"]["changes"]}

    assert "replicas" in advised()
    assert "replicas" not in advised("--flash", "host=30GB") | advised("--node-failures", "0%")


def test_a_run_that_seldom_fails_gets_no_advice_and_one_without_an_mtbf_no_goodput(site):
    site.policy({"every": "30m"}, host={}, lustre=LAST)
    calm = site.json("size", "--bytes", "10GB", "--mtbf", "30d")
    assert calm["goodput"] > 0.998 and calm["advice"] is None
    assert site.json("size", "--bytes", "10GB")["goodput"] is None
    assert "and the goodput, give --mtbf" in site.cli("size", "--bytes", "10GB").stdout


def test_the_policy_of_init_for_a_cluster_needs_no_advice(site):
    paths = TierPaths("/dev/shm/tierctl", "/local/ckpt", "/lustre/ckpt")
    site.policy_file.write_text(starter_policy("run", "/nowhere", paths, cluster=True))
    report = site.json("size", *CLUSTER)
    assert report["goodput"] > 0.95 and report["advice"] is None
    assert [tier["bytes_per_day"] for tier in report["tiers"][1:]] == approx([48 * 7e12 / 640, 24 * 7e12])


@pytest.mark.parametrize(("option", "replicas"), [("--cluster", 2), ("--no-cluster", 1)])
def test_init_replicates_memory_and_thins_the_disk_only_for_a_cluster(site, option, replicas):
    site.policy_file.write_text(site.cli("init", option, "--dry-run", policy=False).stdout)
    memory, disk, *_ = tierctl.load_policy(site.policy_file).tiers
    assert (memory.replicas, bool(disk.every)) == (replicas, replicas > 1)
