"""`tierctl promote` and `tierctl restore`."""

import pytest
import safetensors.torch

import tierctl
from support.commands import listed, save_steps, tree

MANUAL = {"promote": "manual"}


def test_promote_goes_one_tier_down_at_a_time(site):
    site.policy(nvme={}, lustre=MANUAL, archive=MANUAL)
    save_steps(site, [1, 2])
    site.cli("promote", 1)
    assert listed(site) == {1: ["nvme", "lustre"], 2: ["nvme"]}
    site.cli("promote", 1)
    assert "already" in site.cli("promote", 1).stdout
    assert site.steps("archive") == [1]


def test_promote_warms_a_restart_and_prune_leaves_that_copy(site, s3):
    site.policy(host={}, nvme={"keep": {"last": 1}}, archive=s3.tier())
    save_steps(site, [1, 2])
    site.cli("promote", 1, "--from", "archive", "--to", "nvme")
    site.cli("promote", "--to", "host")
    site.cli("prune")
    assert (site.steps("host"), site.steps("nvme")) == ([2], [1, 2])
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        assert [ckpt.restore({"step": 0}, step).tier for step in (1, 2)] == ["nvme", "host"]


def test_bare_promote_finishes_what_the_policy_wants(site):
    site.policy(nvme={})
    save_steps(site, [1, 2, 3])
    site.policy(nvme={"keep": {"last": 1}}, lustre={"keep": {"last": 2}}, archive=MANUAL)
    site.cli("promote")
    assert listed(site) == {3: ["nvme", "lustre"], 2: ["lustre"]}
    assert site.json("promote")["actions"] == []


def test_a_damaged_source_is_never_sealed_below(site):
    site.policy(nvme={}, lustre=MANUAL)
    save_steps(site, [1])
    site.flip("nvme", 1)
    assert "damaged" in site.cli("promote", 1, status=1).stderr
    assert site.steps("lustre") == []


def test_promote_to_a_full_tier_says_what_is_needed(site):
    site.policy(nvme={}, lustre=MANUAL | {"capacity": "1kB"})
    save_steps(site, [1])
    assert 'tier "lustre" is full: step 1 needs' in site.cli("promote", 1, status=1).stderr


def test_restore_writes_a_folder_that_opens_without_the_run(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1, 2])
    assert site.json("restore", 1, "--from", "lustre", "--to", "a/b")["tier"] == "lustre"
    site.wipe("nvme", "lustre")
    assert tierctl.load(site.folder / "a/b")["step"] == 1
    assert safetensors.torch.load_file(site.folder / "a/b/part-00000.safetensors")["weights"].eq(1).all()


def test_restore_reads_bad_bytes_from_the_next_tier_or_else_falls_back(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1, 2])
    site.flip("nvme", 2)
    assert "read from another copy" in site.cli("restore", "--to", "repaired").stderr
    assert tierctl.load(site.folder / "repaired")["weights"].eq(2).all()

    site.flip("lustre", 2)
    assert "using step 1" in site.cli("restore", "--to", "older").stderr
    assert tierctl.load(site.folder / "older")["step"] == 1
    assert "damaged" in site.cli("restore", 2, "--to", "named", status=1).stderr
    assert not (site.folder / "named").exists()


@pytest.mark.parametrize("name", ["dir/.hidden", "dir"])
def test_restore_refuses_what_is_not_an_empty_folder(site, name):
    site.policy(nvme={})
    save_steps(site, [1])
    (site.folder / name).parent.mkdir(exist_ok=True)
    (site.folder / name).write_text("mine")
    before = tree(site.folder)
    site.cli("restore", "--to", "dir", status=2)
    assert tree(site.folder) == before
