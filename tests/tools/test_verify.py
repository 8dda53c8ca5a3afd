"""`tierctl verify`."""

import pytest

from support.commands import save_steps, tree


def states(site, *arguments, status):
    findings = site.json("verify", *arguments, status=status)["findings"]
    return sorted((found["tier"], found["state"]) for found in findings)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


def lengthen(path):
    path.write_bytes(path.read_bytes() + b"\0")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("part-00000.safetensors", cut_short),
        ("part-00000.safetensors", lengthen),
        ("part-00000.safetensors", lambda path: path.unlink()),
        ("part-00000.json", cut_short),
        ("manifest.json", cut_short),
    ],
)
def test_damage_is_found_and_repaired(site, name, damage):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1])
    [copy] = site.copies("lustre")
    whole = tree(copy)
    damage(copy / name)
    assert states(site, status=1) == [("lustre", "damaged"), ("nvme", "ok")]
    assert states(site, "--repair", status=0) == [("lustre", "repaired"), ("nvme", "ok")]
    assert tree(copy) == whole


def test_two_copies_that_are_damaged_in_different_places_repair_each_other(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1], size=1 << 20)
    site.flip("nvme", 1, at=5000)
    site.flip("lustre", 1)
    assert states(site, "--repair", status=0) == [("lustre", "repaired"), ("nvme", "repaired")]
    assert not list(site.folder.glob("*/run/leases/*_damage_*"))
    site.cli("verify")


def test_what_cannot_be_repaired_is_left_as_it_is(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1])
    for tier in ("nvme", "lustre"):
        site.flip(tier, 1)
    before = tree(site.copies("lustre")[0])
    assert "cannot be repaired" in site.cli("verify", "--repair", status=1).stdout
    assert tree(site.copies("lustre")[0]) == before


def test_a_damaged_mark_is_repaired(site):
    site.policy(nvme={}, lustre={})
    save_steps(site, [1])
    site.cli("pin", 1, "v1")
    [mark] = site.root("lustre").glob("run/marks/pin-*")
    whole = mark.read_bytes()
    cut_short(mark)
    assert ("lustre", "damaged") in states(site, status=1)
    site.cli("verify", "--repair")
    assert mark.read_bytes() == whole


def test_a_changed_object_is_found_and_repaired(site, s3):
    tier = s3.tier()
    site.policy(nvme={}, archive=tier)
    save_steps(site, [1])
    [key] = [key for key in s3.keys(tier) if key.endswith(".safetensors")]
    s3.client.put_object(Bucket=tier["path"].split("/")[2], Key=key, Body=b"other bytes")
    assert states(site, 1, "--from", "archive", status=1) == [("archive", "damaged")]
    site.cli("verify", "--repair")
    site.cli("verify")
