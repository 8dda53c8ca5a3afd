"""Once anyone has found a copy damaged, no good one is given up for it."""

import os
import shutil

import pytest

import tierctl
from support.commands import import_step, listed, restored_step, save_steps

LAST = {"keep": {"last": 1}}


def damage(site, tier, step):
    site.flip(tier, step, "files/weights")


def test_a_damaged_copy_displaces_no_good_one_and_expires(site):
    site.policy(lustre=LAST)
    for step in (1, 2):
        import_step(site, step)
    damage(site, "lustre", 2)
    site.cli("verify", status=1)
    site.cli("prune")
    assert site.steps("lustre") == [1, 2] and "is damaged" in site.cli("ls").stderr
    import_step(site, 3)
    site.cli("prune")
    assert site.steps("lustre") == [3] and not list(site.root("lustre").glob("run/leases/*"))


def test_the_nightly_job_keeps_the_older_one_when_it_finds_the_newer_damaged(site):
    site.policy(lustre=LAST, archive=LAST | {"promote": "nightly"})
    for step in (1, 2):
        import_step(site, step)
    damage(site, "lustre", 2)
    site.cli("archive", status=1)
    assert 1 in site.steps("lustre")


def test_a_pins_damaged_copy_is_made_again_before_the_good_one_goes(site):
    site.policy(lustre=LAST, archive=LAST | {"promote": "nightly"})
    import_step(site, 1)
    site.cli("pin", 1, "v1")
    site.cli("archive")
    damage(site, "archive", 1)
    site.cli("verify", status=1)
    import_step(site, 2)
    site.cli("prune")
    site.cli("rm", 1, "--from", "lustre", status=1)
    assert listed(site)[1] == ["lustre", "archive"]
    assert "repairs a damaged copy" in site.cli("archive").stdout
    assert listed(site)[1] == ["archive"] and site.cli("verify").stderr == site.cli("ls").stderr == ""


def test_a_copy_that_is_found_whole_again_counts_again(site):
    site.policy(lustre=LAST)
    for step in (1, 2):
        import_step(site, step)
    for status in (1, 0):  # The second flip undoes the first.
        damage(site, "lustre", 2)
        site.cli("verify", status=status)
    site.cli("prune")
    assert site.steps("lustre") == [2]


def test_a_copy_counts_as_damaged_until_its_last_file_is_gone(site):
    site.policy(lustre=LAST | {"faulty": True})
    for step in (1, 2):
        import_step(site, step)
    damage(site, "lustre", 1)
    site.cli("verify", status=1)
    notes = site.root("lustre") / "run" / "leases"
    with site.fault("lustre", "Denied", on="delete", name="*/weights"):
        site.cli("prune", status=1)
    assert site.steps("lustre") == [2] and list(notes.glob("*_damage_*"))
    said = site.cli("prune").stdout
    assert "its deletion was interrupted" in said and "unsealed" not in said
    assert not list(notes.glob("*")) and not list(site.root("lustre").glob("run/step-00000001-*"))


def test_promote_rewrites_a_copy_that_is_known_to_be_damaged(site):
    site.policy(lustre={}, archive={"promote": "manual"})
    import_step(site, 1)
    site.cli("promote", 1, "--to", "archive")
    for tier in ("archive", "lustre"):
        damage(site, tier, 1)
        site.cli("verify", status=1)
        assert "repairs a damaged copy" in site.cli("promote", 1, "--to", tier).stdout
        assert site.cli("ls").stderr == ""
        site.cli("verify")


def test_a_good_copy_stays_while_a_higher_tier_has_it_damaged(site):
    site.policy(lustre={}, archive=LAST)
    for step in (1, 2):
        import_step(site, step)
        site.cli("promote") if step == 1 else damage(site, "lustre", 1)
    site.cli("verify", status=1)
    site.cli("promote")
    site.cli("prune")
    assert site.json("ls")[1]["stays"]["archive"] == ['can repair the copy on "lustre"']
    site.cli("verify", "--repair")
    site.cli("prune")
    assert listed(site)[1] == ["lustre"]


def test_a_good_copy_stays_while_a_higher_tier_that_may_need_it_is_down(site):
    vault = {"driver": "shared", "faulty": True}
    site.policy(lustre=LAST, vault=vault, archive={})
    for step in (1, 2):
        import_step(site, step)
    site.cli("promote")
    site.cli("prune")
    damage(site, "vault", 1)
    site.cli("verify", status=1)
    site.policy(lustre=LAST, vault=vault, archive=LAST)
    with site.fault("vault", "Unreachable"):
        site.cli("prune", status=1)
    site.cli("verify", "--repair")
    site.cli("prune")
    assert listed(site)[1] == ["vault"]


def test_a_good_copy_stays_while_a_manual_tier_has_it_damaged(site):
    site.policy(lustre=LAST, archive={"promote": "manual"})
    import_step(site, 1)
    site.cli("promote", 1, "--to", "archive")
    damage(site, "archive", 1)
    site.cli("verify", status=1)
    import_step(site, 2)
    site.cli("prune")
    assert site.json("ls")[1]["stays"]["lustre"] == ['held to repair the copy on "archive"']
    site.cli("verify", "--repair")
    site.cli("prune")
    assert listed(site)[1] == ["archive"]


def lose_manifest(site, tier, step):
    [copy] = site.copies(tier, step)
    (copy / "manifest.json").rename(kept := site.folder / f"{tier}-{step}.json")
    for file in copy.rglob("*"):
        os.utime(file, (1, 1))
    return copy, kept


def test_the_files_of_a_pin_that_has_lost_its_manifest_stay_and_are_reported(site):
    site.policy(lustre=LAST)
    save_steps(site, [1])
    site.cli("pin", 1, "v1")
    save_steps(site, [2])
    copy, manifest = lose_manifest(site, "lustre", 1)
    site.cli("prune")
    assert "has lost its manifest" in site.cli("status", status=1).stderr
    assert "has lost its manifest" in site.cli("show", "v1", status=1).stderr
    assert 'pinned as "v1"' in site.cli("verify", status=1).stderr
    manifest.rename(copy / "manifest.json")
    assert restored_step(site, "v1") == 1

    lose_manifest(site, "lustre", 1)
    site.cli("unpin", "v1")
    site.cli("prune")
    assert not copy.exists()


def test_a_pin_with_no_copy_left_is_reported_until_it_is_given_up(site):
    site.policy(lustre={})
    for step in (1, 2):
        import_step(site, step)
    site.cli("pin", 1, "v1")
    shutil.rmtree(site.copies("lustre", 1)[0])
    assert 'pinned as "v1"' in site.cli("ls").stderr
    assert "no copy is visible" in site.cli("show", "v1", status=3).stderr
    site.cli("verify", status=1)
    site.cli("unpin", "v1")
    site.cli("verify")


def test_a_finished_run_that_has_lost_its_manifests_is_not_a_new_run(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1])
    for tier in ("nvme", "lustre"):
        lose_manifest(site, tier, 1)
    site.cli("ls", status=1)
    with pytest.raises(tierctl.Corrupt, match="has lost its manifest"):
        restored_step(site)
