"""Each trouble of the runbook is brought about, its commands are typed, and the trouble must be over."""

import shutil

import pytest
import yaml

import tierctl
from support.commands import listed, restored_step, save_steps, stored
from support.manual import examples, type_in

pytestmark = pytest.mark.slow


def first_look(site):
    before = stored(site)
    yield
    assert stored(site) == before


def a_node_goes(site):
    shutil.rmtree(site.copies("lustre", 5000)[0])
    yield
    assert site.steps("nvme") == []
    assert restored_step(site) == 5000


def going_back(site):
    yield
    assert restored_step(site) == 4000 and restored_step(site, "diverged") == 5000
    site.cli("rollback", 5000, "--yes")
    assert restored_step(site) == 5000


def a_tier_is_full(site):
    policy = yaml.safe_load(site.policy_file.read_text())
    policy["tiers"][2]["capacity"] = int(3.5 * site.json("ls")[0]["bytes"])
    site.policy_file.write_text(yaml.safe_dump(policy))
    site.cli("pin", 3000, "v1")
    with pytest.raises(tierctl.SaveFailed, match="is full"):
        save_steps(site, [6000], resume=True)
    yield
    assert listed(site)[3000] == ["archive"] and 6000 in site.steps("lustre")


def a_tier_is_down(site):
    with site.fault("lustre", "Unreachable"):
        yield


def a_tier_is_back(site):
    shutil.rmtree(site.copies("lustre", 5000)[0])
    yield
    assert 5000 in site.steps("lustre")


def a_copy_is_damaged(site):
    site.flip("lustre", 5000)
    yield
    site.wipe("host", "nvme")
    assert restored_step(site) == 5000


def it_cannot_be_repaired(site):
    for tier in ("nvme", "lustre"):
        site.flip(tier, 4000)
    site.cli("verify", "--repair", status=1)
    yield
    assert 4000 not in listed(site)


def the_archive_is_behind(site):
    yield
    assert site.steps("archive") == [3000, 5000]


def only_the_archive_is_left(site):
    site.cli("archive")
    site.wipe("host", "nvme", "lustre")
    yield
    site.wipe("archive")
    assert restored_step(site) == 5000


@pytest.mark.parametrize("example", examples("sh", "runbook"), ids=str)
def test_the_commands_end_the_trouble(site, example):
    last, archive = {"keep": {"last": 2}}, {"promote": "nightly", "keep": {"milestones": {"step": 3000}}}
    site.policy(host={}, nvme=last, lustre=last | {"faulty": True}, archive=archive)
    save_steps(site, [3000, 4000, 5000])
    trouble = globals()[example.heading.lower().replace(" ", "_")](site)
    next(trouble)
    type_in(site, example.text, TIERCTL_POLICY=str(site.policy_file))
    assert next(trouble, "over") == "over"
