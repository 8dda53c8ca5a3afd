"""`keep_weights` keeps a checkpoint's weights after the rest is deleted."""

import pytest
import torch
from safetensors.torch import load_file

import tierctl
from support.components import bases, bytes_on, listing_of, restored_values, steps_of_weights, train

AGEING = {"keep": {"last": 1}, "keep_weights": {"last": 3}}


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("memory", [{}, {"host": {}}], ids=["direct", "memory"])
def test_a_checkpoint_ages_into_its_weights(site, memory, incremental):
    policy = site.policy({"incremental": incremental}, **memory, nvme={"keep": {"last": 1}}, lustre=AGEING)
    saved = train(policy, range(1, 6))
    assert (site.steps("nvme"), steps_of_weights(site, "nvme")) == ([5], [5])
    assert (site.steps("lustre"), steps_of_weights(site, "lustre")) == ([5], [3, 4, 5])
    assert len(bases(site, "lustre")) == incremental
    assert listing_of(site, "lustre").used == bytes_on(site, "lustre")
    (folder,) = site.root("lustre").glob("run/weights-00000003-*")
    stored = {
        k: t
        for each in (folder, *bases(site, "lustre"))
        for k, t in load_file(each / "part-00000.safetensors").items()
    }
    assert stored.keys() == {path for path in saved[3] if path.startswith("model.")}
    assert all(torch.equal(tensor, saved[3][path]) for path, tensor in stored.items())
    site.wipe("host", "nvme")
    torch.testing.assert_close(restored_values(policy), saved[5], rtol=0, atol=0)


@pytest.mark.parametrize(
    "above", [{"host": {}}, {"host": {}, "nvme": {"keep": {"last": 1}}}], ids=["memory", "disk"]
)
def test_a_tier_without_keep_takes_only_weights_and_pins(site, above):
    tiers = {**above, "archive": {"keep_weights": {"last": 2}}, "lustre": {"keep": {"last": 1}}}
    train(site.policy(**tiers), [1, 2, 3])
    assert (site.steps("archive"), steps_of_weights(site, "archive")) == ([], [2, 3])
    assert site.steps("lustre") == [3]


def test_a_pin_keeps_the_whole_checkpoint(site):
    policy = site.policy(host={}, lustre={"keep": {"last": 1}}, archive={"keep_weights": {"last": 1}})
    train(policy, [1], pin="v1")
    train(policy, [2, 3])
    assert (site.steps("archive"), steps_of_weights(site, "archive")) == ([1], [1, 3])


def test_a_tier_holds_only_the_weights_that_the_nightly_archive_waits_for(site):
    archive = {"promote": "nightly", "keep_weights": {"milestones": {"step": 2}}}
    train(site.policy(host={}, lustre={"keep": {"last": 1}}, archive=archive), range(1, 6))
    assert site.steps("lustre") == [5] and {2, 4} <= set(steps_of_weights(site, "lustre"))
    site.cli("archive")
    assert site.steps("archive") == [] and {2, 4} <= set(steps_of_weights(site, "archive"))
    assert steps_of_weights(site, "lustre") == [5]


def test_a_checkpoint_from_before_keep_weights_stays_whole(site):
    train(site.policy(lustre={}), [1, 2])
    train(site.policy(lustre=AGEING), [3, 4])
    assert (site.steps("lustre"), steps_of_weights(site, "lustre")) == ([2, 4], [3, 4])


def test_a_state_without_the_weights_key_is_kept_whole_with_a_warning(site, caplog):
    with tierctl.Checkpointer(site.policy(lustre=AGEING)) as ckpt:
        for step in range(1, 5):
            ckpt.save(step, {"net": torch.rand(3)})
    assert site.steps("lustre") == [2, 3, 4] and caplog.text.count("the state has no model") == 1
