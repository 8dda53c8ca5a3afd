"""A restore finds its checkpoint, and reads intact bytes of it."""

import os
import shutil
import subprocess
from itertools import product

import pytest

import tierctl
from support.machine import run_without_privileges
from support.training import assert_same, filled, new_state, train

THREE_MIB = 3 << 18


def saved(site, *steps, size=1000, run="run", **tiers):
    policy = site.policy(run=run, **tiers or {"nvme": {}, "lustre": {}})
    with tierctl.Checkpointer(policy) as ckpt:
        for step in steps:
            ckpt.save(step, filled(step, size))
    return policy


def restore(policy, *arguments, size=1000, **options):
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state := filled(-1, size), *arguments, **options)
    assert_same(state, filled(restored.step, size))
    return restored


def test_a_checkpoint_is_named_by_latest_a_step_or_an_id(site):
    policy = saved(site, 1, 2, 3)
    names = ["latest", 1, "2", site.copies("nvme", 2)[0].name]
    assert [restore(policy, name).step for name in names] == [3, 1, 2, 2]
    with pytest.raises(tierctl.NotFound, match="step 4"):
        restore(policy, 4)


def test_a_named_checkpoint_of_a_new_run_is_not_found(site):
    with pytest.raises(tierctl.NotFound):
        restore(site.policy(nvme={}), 5)


def test_what_is_bad_on_one_tier_comes_from_the_next(site, caplog):
    policy = saved(site, 1, 2)
    (copy,) = site.copies("nvme", 2)
    harms = {
        "flip": lambda path: site.flip("nvme", 2, path.name, -3),
        "truncate": lambda path: os.truncate(path, path.stat().st_size // 2),
        "remove": os.unlink,
    }
    for name, harm in product(["part-00000.safetensors", "part-00000.json", "manifest.json"], harms):
        intact = (path := copy / name).read_bytes()
        harms[harm](path)
        caplog.clear()
        assert restore(policy).step == 2, (name, harm)
        assert str(path) in caplog.text or (name, harm) == ("manifest.json", "remove"), (name, harm)
        path.write_bytes(intact)
        assert restore(policy).tier == "nvme"


def test_copies_that_are_damaged_in_different_places_make_a_whole_one(site):
    policy = saved(site, 1, size=THREE_MIB)
    site.flip("nvme", 1, at=5000)
    site.flip("lustre", 1, at=-1)
    assert restore(policy, size=THREE_MIB).step == 1


def test_an_older_checkpoint_is_the_fallback_for_latest_but_never_for_a_named_one(site, caplog):
    policy = saved(site, 1, 2, nvme={})
    site.flip("nvme", 2)
    assert restore(policy).step == 1
    assert "step 2 cannot be read" in caplog.text and "using step 1" in caplog.text
    with pytest.raises(tierctl.Corrupt, match=r'step 2 .*tier "nvme"'):
        restore(policy, 2)


@pytest.mark.parametrize("name", ["part-00000.safetensors", "manifest.json"])
def test_a_run_that_is_all_damaged_is_not_a_new_run(site, name):
    policy = saved(site, 1, 2, nvme={})
    for step in (1, 2):
        site.flip("nvme", step, name, -3)
    with pytest.raises(tierctl.Corrupt):
        restore(policy)


def test_a_replacement_cluster_restores_from_the_archive_or_fails_without_it(site, own_s3):
    policy = saved(site, 30, nvme={}, lustre={}, archive=own_s3.tier(promote="nightly"))
    site.cli("archive")
    site.wipe("nvme", "lustre")
    restored = restore(policy)
    assert (restored.step, restored.tier) == (30, "archive")
    own_s3.stop()
    with pytest.raises(tierctl.Unreachable, match='tier "archive"'):
        restore(policy)


def test_an_unmounted_tier_is_not_a_new_run(site):
    policy = site.policy(nvme={}, lustre={"path": str(site.folder / "mount" / "ckpt"), "timeout": "0.5s"})
    with pytest.raises(tierctl.Unreachable, match="mount it"):
        restore(policy)


@pytest.mark.parametrize("on", ["*", "read"])
def test_a_hung_tier_is_passed_over_with_a_warning(site, caplog, on):
    saved(site, 1)
    policy = site.policy(nvme={"faulty": True, "timeout": "1s"}, lustre={})
    with site.fault("nvme", "hang", on, "*.safetensors" if on == "read" else "*"):
        assert restore(policy).tier == "lustre"
    assert 'tier "nvme": no answer' in caplog.text


def test_a_job_that_only_restores_starts_no_mover_and_deletes_nothing(site):
    saved(site, 1, 2, 3, nvme={})
    with tierctl.Checkpointer(site.policy(host={}, nvme={"keep": {"last": 1}}, lustre={})) as ckpt:
        ckpt.restore(filled(0))
        ckpt.due(4)
        ckpt.wait()
        assert site.processes() == []
    assert (site.steps("nvme"), site.root("lustre").exists()) == ([1, 2, 3], False)
    assert [path for path in site.memory.rglob("*") if path.is_file()] == []


def test_a_reader_without_write_access_works(site):
    saved(site, 1, lustre={})
    subprocess.run(["chmod", "-R", "a-w", site.root("lustre")], check=True)
    program = """
        import os, sys, tierctl
        assert not os.access(sys.argv[2], os.W_OK)
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            print(ckpt.restore({"step": 0}, only="step").step, tierctl.load(sys.argv[2])["step"])
    """
    try:
        done = run_without_privileges(site, program, site.root("lustre") / "run")
    finally:
        subprocess.run(["chmod", "-R", "u+w", site.root("lustre")], check=True)
    assert (done.stdout, done.stderr) == ("1 1\n", "")


def test_a_source_is_used_only_while_the_run_has_no_checkpoint(site):
    base, tuned = new_state(), new_state(seed=1)
    train(base)
    source = tierctl.load_policy(site.policy(run="base", lustre={}))
    with tierctl.Checkpointer(source) as ckpt:
        ckpt.save(900, base)
    policy = site.policy(run="tuned", lustre={"keep": {"last": 1}})
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(tuned, only="model", source=source)
        assert (restored.run, restored.step, len(tuned["optim"].state)) == ("base", 900, 0)
        assert_same(tuned["model"].state_dict(), base["model"].state_dict())
        train(tuned)
        ckpt.save(1, tuned)
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(again := new_state(seed=2), only="model", source=source)
    assert (restored.run, restored.step) == ("tuned", 1)
    assert_same(again["optim"].state_dict(), tuned["optim"].state_dict())
    assert site.steps("lustre") == [900, 1]


def test_load_takes_a_policy_a_runs_folder_or_one_checkpoints_folder(site):
    policy = saved(site, 1, 2)
    moved = shutil.copytree(site.copies("lustre", 1)[0], site.folder / "my $copy")
    assert_same(tierctl.load(policy), filled(2))
    assert_same(tierctl.load(site.root("lustre") / "run", 1), filled(1))
    assert_same(tierctl.load(str(moved), keys="step"), {"step": 1})
    for arguments in [(moved, 2), (site.root("lustre"),)]:
        with pytest.raises(tierctl.NotFound):
            tierctl.load(*arguments)


def test_load_takes_a_runs_url(site, s3, monkeypatch):
    saved(site, 1, archive=(bucket := s3.tier()))
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    assert_same(tierctl.load(f"{bucket['path']}/run"), filled(1))
