"""Once anyone has found a copy damaged, no good one is given up for it."""

from support.commands import import_step, listed

LAST = {"keep": {"last": 1}}


def damage(site, tier, step):
    site.flip(tier, step, "files/weights")


def test_a_damaged_copy_displaces_none_and_ages_out(site):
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
