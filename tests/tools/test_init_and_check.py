"""`tierctl init` and `tierctl check`."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import tierctl
from support.commands import save_steps, tree
from tierctl.tiers.drivers.mounts import Mount
from tierctl.tools.starter_policy import TierPaths, choose_paths, starter_policy


def test_init_writes_a_policy_that_works_here(site):
    environment = os.environ | {"LOGNAME": site.memory.name}  # Keeps its folders apart from a real user's.
    site.cli("init", policy=False, env=environment)
    policy = tierctl.load_policy(site.policy_file)
    try:
        assert policy.tiers[0].is_memory and not policy.tiers[-1].is_memory
        assert all(tier["ok"] for tier in site.json("check")["tiers"])
        save_steps(site, [1])
        assert tierctl.load(site.policy_file)["step"] == 1
    finally:
        for tier in policy.tiers:
            shutil.rmtree(tier.path, ignore_errors=True)


def test_the_policy_of_init_saves_on_a_preemption(site):
    site.policy_file.write_text(starter_policy("run", str(site.folder), TierPaths(None, "disk", None)))
    earlier = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            assert not ckpt.due(1)
            signal.raise_signal(signal.SIGTERM)
            assert ckpt.due(2)
            ckpt.save(2, {"step": 2})
            assert ckpt.stopping
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert tierctl.load(site.policy_file)["step"] == 2


def test_init_repaths_no_file_unless_forced(site):
    site.policy_file.write_text("mine")
    assert "--force" in site.cli("init", status=2).stderr
    assert site.policy_file.read_text() == "mine"
    site.cli("init", "--force", "--run", "2026")
    assert tierctl.load_policy(site.policy_file).run == "2026"


def test_init_prefers_nvme_and_lustre(tmp_path):
    kinds = {"sata": "ext4", "nvme0n1": "xfs", "nfs": "nfs4", "scratch": "lustre", "absent": "lustre"}
    for name in kinds.keys() - {"absent"}:
        (tmp_path / name).mkdir()
    mounts = [Mount(f"/dev/{name}", str(tmp_path / name), kind) for name, kind in kinds.items()]
    paths = choose_paths(mounts, "/nowhere")
    assert [Path(path).parents[1] for path in paths[1:3]] == [tmp_path / "nvme0n1", tmp_path / "scratch"]


@pytest.mark.parametrize(("kind", "driver"), [("lustre", "lustre"), ("nfs4", "shared")])
def test_init_chooses_the_driver_that_fits_the_mount(tmp_path, kind, driver):
    paths = choose_paths([Mount("server:/", str(tmp_path), kind)], "/nowhere")
    (tmp_path / "run.yaml").write_text(starter_policy("run", "/nowhere", paths))
    assert tierctl.load_policy(tmp_path / "run.yaml").home.driver == driver


def test_two_projects_with_one_name_share_no_folder(tmp_path):
    mounts = [Mount("shm", "/dev/shm", "tmpfs"), Mount("server:/", str(tmp_path), "nfs4")]
    a, b = ({*choose_paths(mounts, f"/{project}/train")[:3]} - {None} for project in "ab")
    assert len(a) == 2 and not a & b


@pytest.mark.parametrize("path", ["/a b/#c: d", "/${HOME}/x", "/é/[1]", "/{x}"])
def test_a_mounts_name_stays_text_in_the_policy(tmp_path, path):
    (tmp_path / "run.yaml").write_text(starter_policy("no", str(tmp_path), TierPaths(None, path, None)))
    policy = tierctl.load_policy(tmp_path / "run.yaml")
    assert (policy.run, policy.tiers[0].path) == ("no", path)


def test_check_names_each_tier_that_fails_and_leaves_nothing(site):
    site.policy(nvme={}, lustre={"faulty": True}, archive={"path": str(site.folder / "no" / "mount")})
    with site.fault("lustre", "Denied", on="write"):
        report = site.json("check", status=1)
    assert [tier["ok"] for tier in report["tiers"]] == [True, False, False]
    assert "Denied" in report["tiers"][1]["error"] and "mount" in report["tiers"][2]["error"]
    assert tree(site.root("nvme")) == {}


def test_check_probes_s3(site, s3):
    tier = s3.tier()
    site.policy(nvme={}, archive=tier)
    site.cli("check")
    assert s3.keys(tier) == []
    site.policy(nvme={}, archive=tier | {"path": "s3://no-such-bucket/ckpt"})
    assert "no-such-bucket" in site.cli("check", status=1).stderr


def test_check_warns_of_a_policy_that_keeps_nothing_off_the_node(site):
    site.policy(host={}, nvme={})
    assert "lost with it" in site.cli("check").stderr
