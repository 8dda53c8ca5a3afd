"""Pruning after damage deletes nothing that a repair needs, and hides no loss."""

import os
import shutil

import pytest

from support.components import bases, steps_of_weights, train

pytestmark = pytest.mark.slow

INCREMENTAL = {"incremental": True}
AGEING = {"keep": {"last": 1}, "keep_weights": {"last": 2}}


def let_a_day_pass(site):
    for lease in site.folder.glob("*/run/leases/*_sealed_*"):
        lease.unlink()
    for path in site.folder.rglob("*"):
        os.utime(path, (1, 1))


def change_base(step, state):
    state["model"]["base"].weight.data += 1


@pytest.mark.parametrize("kind", ["step", pytest.param("weights", marks=pytest.mark.long)])
def test_a_pin_that_loses_its_manifest_is_reported_and_not_swept(site, kind):
    train(site.policy(INCREMENTAL, lustre=AGEING), [1] if kind == "step" else [1, 2])
    site.cli("pin", 1, "v1")
    train(site.policy_file, [3, 4])
    (manifest,) = site.root("lustre").glob(f"run/{kind}-00000001-*/manifest.json")
    backup = manifest.rename(site.folder / "backup")
    let_a_day_pass(site)
    site.cli("prune")
    left = "only the weights are left" if kind == "step" else "no copy is left"
    for command in ("status", "verify", "archive"):
        assert left in site.cli(command, status=1).stderr
    assert f"{manifest.parent.name} has lost its manifest" in site.cli("status", status=1).stderr
    backup.rename(manifest)
    site.cli("verify")


@pytest.mark.parametrize(
    ("rules", "is_gone"),
    [
        (AGEING, False),
        pytest.param({"keep": {"last": 1}}, False, marks=pytest.mark.long),
        pytest.param(AGEING, True, marks=pytest.mark.long),
    ],
)
def test_the_last_good_base_stays_until_it_has_repaired_another_tiers(site, rules, is_gone):
    train(site.policy(INCREMENTAL, lustre=rules, archive={"promote": "manual"}), [1])
    site.cli("promote", 1, "--to", "archive")
    train(site.policy_file, [2, 3])
    if rules is AGEING:  # Only weights have the old base then.
        train(site.policy_file, [4], before_save=change_base)
    assert 1 not in site.steps("lustre") + steps_of_weights(site, "lustre")
    (base,) = bases(site, "archive")
    if is_gone:
        shutil.rmtree(base)
    else:
        os.truncate(base / "part-00000.safetensors", 100)
        site.cli("verify", status=1)
    train(site.policy_file, [5, 6], before_save=change_base)
    let_a_day_pass(site)
    site.cli("prune")
    assert 'held to repair a base on "archive"' in site.cli("ls").stdout
    assert "no good copy of base-" in site.cli("rm", 3, status=1).stderr
    site.cli("verify", "--repair")
    site.cli("prune")
    assert base.name not in [each.name for each in bases(site, "lustre")]
    site.cli("verify")


def test_a_base_with_a_foreign_file_is_deleted_once(site):
    train(site.policy(INCREMENTAL, lustre={"keep": {"last": 1}}), [1])
    (base,) = bases(site, "lustre")
    (base / ".DS_Store").touch()
    train(site.policy_file, [2], before_save=change_base)
    assert "nothing to prune" in site.cli("prune").stdout
    assert os.listdir(base) == [".DS_Store"]


def test_a_tier_with_only_the_weights_is_not_said_to_have_nothing(site):
    train(site.policy(lustre={}, archive={"keep_weights": {"last": 1}}), [1])
    refused = site.cli("restore", 1, "--from", "archive", "--to", "out", status=3)
    assert 'tier "archive" has only the weights of step 1; it is on lustre' in refused.stderr
