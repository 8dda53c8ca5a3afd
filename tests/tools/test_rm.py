"""`tierctl rm`."""

import torch

import tierctl
from support.commands import import_step, listed, save_steps, stored


def test_rm_deletes_every_copy_or_just_one(site):
    site.policy(nvme={}, lustre={}, archive={"promote": "manual"})
    save_steps(site, [1, 2])
    site.cli("promote", 1)
    site.cli("rm", 1)
    site.cli("rm", 2, "--from", "nvme")
    assert listed(site) == {2: ["lustre"]}
    assert "it is on lustre" in site.cli("rm", 2, "--from", "nvme", status=3).stderr
    assert "removed by hand" in site.cli("log", 1).stdout


def test_the_lowest_copy_of_a_pin_stays(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1])
    site.cli("pin", 1, "v1")
    before = stored(site)
    for arguments in ([], ["--from", "lustre"]):
        assert "pinned as v1" in site.cli("rm", "v1", *arguments, status=1).stderr
    assert stored(site) == before
    site.cli("rm", 1, "--from", "nvme")
    assert listed(site) == {1: ["lustre"]}


def test_nothing_is_deleted_while_a_pin_may_be_unreadable(site):
    site.policy(nvme={}, lustre={"faulty": True})
    save_steps(site, [1])
    with site.fault("lustre", "Unreachable"):
        site.cli("rm", 1, status=1)
    (site.root("lustre") / "run/marks/pin-0123456789abcdef.json").write_text("{")
    assert "may be a pin" in site.cli("rm", 1, status=1).stderr
    assert listed(site) == {1: ["nvme", "lustre"]}


def test_a_copy_that_is_being_read_stays(site):
    site.policy(lustre={"faulty": True})
    import_step(site, 1)
    with site.fault("lustre", "hang", on="read", name="*/weights") as fault:
        reader = site.start("restore", "--to", site.folder / "dir")
        fault.wait_until_hit()
        assert "in use" in site.cli("rm", 1, status=1).stderr
    assert reader.wait() == 0 and site.steps("lustre") == [1]


def test_rm_clears_a_copy_whose_manifest_is_damaged(site):
    site.policy(lustre={"keep": {"last": 1}})
    for step in (1, 2):
        import_step(site, step)
    site.flip("lustre", 1, "manifest.json", at=40)
    site.cli("prune")
    assert site.steps("lustre") == [1, 2]
    site.cli("rm", 1)
    assert site.steps("lustre") == [2]


def test_rm_leaves_another_runs_checkpoint(site):
    site.policy(run="other", lustre={})
    import_step(site, 1)
    site.policy(lustre={})
    import_step(site, 2)
    [foreign] = site.copies("lustre", 1)
    foreign.rename(site.root("lustre") / "run" / foreign.name)
    assert '"other"' in site.cli("rm", 1, status=1).stderr
    assert site.steps("lustre") == [1, 2]


def test_the_last_good_copy_is_not_deleted_in_favour_of_a_damaged_one(site):
    site.policy(nvme={}, lustre={}, archive={})
    save_steps(site, [1])
    site.flip("archive", 1)
    site.cli("verify", status=1)
    site.cli("rm", 1, "--from", "nvme")
    for dry_run in (["--dry-run"], []):
        assert "verify --repair" in site.cli("rm", 1, "--from", "lustre", *dry_run, status=1).stderr
    assert listed(site) == {1: ["lustre", "archive"]}
    site.cli("rm", 1)
    assert listed(site) == {}


def test_rm_latest_does_not_take_the_healthy_checkpoint_for_the_diverged_one(site):
    model = torch.nn.Linear(2, 2)
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"model": model}).wait()
            model.weight.data.fill_(torch.nan)
    assert '"tierctl rm 2"' in site.cli("rm", "latest", status=1).stderr
    site.cli("rm", 2)
    site.cli("rm", "latest")
    assert not site.steps("lustre")
