"""Damaged and lost components are noticed, unneeded ones are deleted, and held weights are evicted."""

import os
import shutil

import pytest
import torch

import tierctl
from support.components import bases, listing_of, new_state, restored_values, steps_of_weights, train

INCREMENTAL = {"incremental": True}
LAST = {"keep": {"last": 1}}


def flip_base(site, tier):
    (path,) = (base / "part-00000.safetensors" for base in bases(site, tier))
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def remove_base(site, tier):
    shutil.rmtree(*bases(site, tier))


@pytest.mark.parametrize("damage", [flip_base, remove_base])
def test_the_next_save_repairs_the_base_of_all_fallbacks(site, damage):
    saved = train(policy := site.policy(INCREMENTAL, lustre={}), [1, 2], state := new_state())
    damage(site, "lustre")
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(3, state)
    assert not listing_of(site, "lustre").damaged
    torch.testing.assert_close(restored_values(policy, 1), saved[1], rtol=0, atol=0)


@pytest.mark.parametrize("damage", [flip_base, remove_base])
def test_clean_deletes_no_good_base_in_favour_of_a_damaged_one(site, damage):
    saved = train(policy := site.policy(INCREMENTAL, nvme={}, lustre={}), [1, 2])
    damage(site, "lustre")
    site.cli("clean")
    if damage is remove_base:
        assert site.steps("nvme") == [1, 2]
        site.cli("promote")
        site.cli("clean")
    assert not site.steps("nvme") and not bases(site, "nvme") and not listing_of(site, "lustre").damaged
    torch.testing.assert_close(restored_values(policy, 1), saved[1], rtol=0, atol=0)


def test_a_lost_base_is_damage_in_every_copy_and_displaces_no_older_checkpoint(site):
    policy = site.policy(INCREMENTAL, lustre={})
    train(policy, [1])
    (first,) = bases(site, "lustre")
    train(policy, [2, 3], before_save=lambda step, state: state["model"]["base"].weight.fill_(1))
    shutil.rmtree(*set(bases(site, "lustre")) - {first})
    assert len(listing_of(site, "lustre").damaged) == 2
    site.policy(INCREMENTAL, lustre=LAST)
    site.cli("prune")
    assert 1 in site.steps("lustre") and first.exists()
    assert "damaged" in str(site.json("status", status=1)["problems"])


@pytest.mark.parametrize("content", [None, b"garbage"])
def test_weights_that_lost_their_manifest_still_outlive_their_checkpoint(site, content):
    train(site.policy(lustre={"keep": {"last": 2}, "keep_weights": {"last": 2}}), [1, 2])
    (manifest,) = site.root("lustre").glob("run/weights-00000001-*/manifest.json")
    before = manifest.read_bytes()
    manifest.write_bytes(content) if content else manifest.unlink()
    site.policy(lustre=LAST | {"keep_weights": {"last": 2}})
    site.cli("prune", "--dry-run")
    site.cli("prune")
    assert site.steps("lustre") == [2] and manifest.read_bytes() == before
    site.cli("verify")


@pytest.mark.parametrize("command", ["prune", "archive", "clean"])
def test_a_base_that_nothing_needs_is_deleted(site, command):
    def change_base(step, state):
        state["model"]["base"].weight.fill_(step)

    lustre = {"keep_weights": {"last": 9}, "keep": {"last": 9}}
    train(site.policy(INCREMENTAL, nvme={}, lustre=lustre), [1, 2], before_save=change_base)
    site.policy(INCREMENTAL, nvme=LAST, lustre=LAST, archive={"promote": "nightly", **LAST})
    site.cli(command)
    tier, steps = ("nvme", []) if command == "clean" else ("lustre", [2])
    assert steps_of_weights(site, tier) == steps and len(bases(site, tier)) == len(steps)


@pytest.mark.parametrize("memory", [{}, {"host": {}}], ids=["direct", "memory"])
def test_a_full_tier_evicts_held_weights_and_their_loss_is_reported_once(site, memory):
    """A checkpoint has 4 MB, of which 3.2 MB are weights."""
    archive = {"promote": "nightly", "training_access": False, "keep_weights": {"milestones": {"step": 1}}}
    train(site.policy(**memory, lustre=LAST | {"capacity": "12MB"}, archive=archive), range(1, 5))
    lost, left = ([1], [2, 3, 4]) if memory else ([1, 2], [3, 4])  # A direct save needs room beforehand.
    assert (site.steps("lustre"), steps_of_weights(site, "lustre")) == ([4], left)
    assert [(loss["step"], loss["wanted_by"]) for loss in site.json("status", status=1)["lost"]] == [
        (step, ["archive"]) for step in lost
    ]
    assert "the weights of step 1" in site.cli("archive", status=1).stderr
    assert steps_of_weights(site, "archive") == left
    site.cli("archive")


def test_the_components_of_an_interrupted_copy_are_deleted_after_an_hour(site):
    train(site.policy(INCREMENTAL, lustre={}, archive={"keep_weights": {"last": 1}, **LAST}), [1])
    site.policy(INCREMENTAL, lustre={}, archive={"promote": "manual"})
    run = site.root("archive") / "run"
    for path in (*run.glob("*/manifest.json"), *run.glob("leases/*")):
        path.unlink()
    site.cli("prune")
    assert bases(site, "archive") and any(run.glob("weights-*/part-*"))
    for path in run.rglob("part-*"):
        os.utime(path, (1, 1))
    site.cli("prune")
    assert not any(run.rglob("part-*"))
