"""Sets up each situation of the runbook and the tasks, types its commands, and checks the result."""

import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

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


def go_back_to_an_earlier_step(site):
    yield
    assert restored_step(site) == 4000 and restored_step(site, "suspect") == 5000
    site.cli("rollback", 5000, "--yes")
    assert restored_step(site) == 5000


def resume_on_fewer_nodes(site):
    shutil.rmtree(site.copies("lustre", 5000)[0])
    yield
    site.wipe("host", "nvme")
    assert restored_step(site) == 5000


def keep_the_best_checkpoint(site):
    yield
    assert site.json("show", 4000)["metrics"] == {"val_loss": 2.31}


def use_the_weights_elsewhere(site):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore({}, 4000)
        ckpt.save(4000, {"model": {"weight": torch.ones(2)}})
    yield
    exported = load_file(site.folder / "release/model.safetensors")
    assert exported["weight"].equal(tierctl.load(site.policy_file, keys="model")["model"]["weight"])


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


@pytest.mark.parametrize("example", [*examples("sh", "runbook"), *examples("sh", "tasks")], ids=str)
def test_the_commands_have_the_effect_that_the_page_promises(site, example):
    last, archive = {"keep": {"last": 2}}, {"promote": "nightly", "keep": {"milestones": {"step": 3000}}}
    site.policy(host={}, nvme=last, lustre=last | {"faulty": True}, archive=archive)
    save_steps(site, [3000, 4000, 5000])
    situation = globals()[example.heading.lower().replace(" ", "_")](site)
    next(situation)
    type_in(site, example.text, TIERCTL_POLICY=str(site.policy_file))
    assert next(situation, "over") == "over"
